import pytest

from graftwork.registry import Setup
from graftwork.testing.parsers import ReasoningParserContract, ToolParserContract
from tests.support.tool_formats import FORMS

REASONING = [
    "deepseek-r1",
    "deepseek-v3",
    "qwen3",
    "qwen3-thinking",
    "glm45",
    "gpt-oss",
    "kimi",
    "kimi_k2",
    "minimax",
    "step3",
]


@pytest.fixture(scope="module")
def shared_setup():
    return Setup({})


class SharedSetup:
    @pytest.fixture(autouse=True)
    def _discover(self, shared_setup):
        self.engine_setup = shared_setup


class TestToolParsers(SharedSetup, ToolParserContract):
    @pytest.fixture(autouse=True, params=FORMS)
    def _choose(self, request):
        self.provider, self.render = request.param.split()[0], FORMS[request.param]


class TestReasoningParsers(SharedSetup, ReasoningParserContract):
    @pytest.fixture(autouse=True, params=REASONING)
    def _choose(self, request):
        self.provider = request.param
