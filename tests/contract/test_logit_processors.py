"""The built-in logit processors pass their suite."""

import pytest

from graftwork.testing import processors
from tests.support.deferred import Deferred


class TestDisallowedTokens(processors.LogitProcessorContract):
    provider = "disallowed_tokens"
    examples = ({"token_ids": [0, 3, 96]}, {"token_ids": []}, {"token_ids": [4]})


@pytest.mark.full
class TestDisallowedTokensDeferred(TestDisallowedTokens):
    plugins = (Deferred(),)
    device = "deferred"


class TestThinkingBudget(processors.LogitProcessorContract):
    provider = "thinking_budget"
    examples = tuple({"thinking_budget": n, "thinking_token_ids": [6, 8, 9]} for n in (0, 3, -1))


class TestQwen3ThinkingBudget(processors.LogitProcessorContract):
    provider = "qwen3_thinking_budget"
    vocab_size = 151936
    prompt_ids = (5, 151667)
    examples = ({"thinking_budget": 2}, None)


class TestDeepSeekR1ThinkingBudget(TestQwen3ThinkingBudget):
    provider = "deepseek_r1_thinking_budget"
    vocab_size = 129280
    prompt_ids = (5, 128798)
