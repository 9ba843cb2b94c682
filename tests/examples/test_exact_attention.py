import pytest

from examples.plugins import exact_attention
from graftwork import testing
from graftwork.api import AttentionBackend, Provider, hookimpl
from tests.support.engines import GREEDY, small_engine
from tests.support.reference import LOGPROBS, Reference

PROMPTS = [list(range(200)), [5, 6, 7]]


@pytest.mark.full
class TestExact(testing.AttentionContract):
    provider = "exact"
    plugins = [exact_attention]


class Forgetful(AttentionBackend):
    """Right, except when a request decodes with 203 keys."""

    def __init__(self, context):
        super().__init__(context)
        self.inner = context.build("torch_native")

    def prepare(self, batch):
        self.is_wrong = self.context.phase == "decode" and (batch.kv_lens == 203).any()
        self.inner.prepare(batch)

    def attend(self, queries, kv, out):
        self.inner.attend(queries, kv, out)
        if self.is_wrong:
            out[0] = 0


class Faulty:
    @hookimpl
    def graftwork_attention_backends(self):
        yield Provider("forgetful", Forgetful)


@pytest.mark.parametrize(
    "other", [pytest.param("torch_native", marks=pytest.mark.full), "forgetful"]
)
def test_output_is_right_and_a_wrong_backend_is_found(tiny_llama, caplog, other):
    options = {"attention_backend": "exact", "compare_attention": other}
    options |= {"chunked_prefill_size": 160, "page_size": 4, "log_level": "warning"}
    with small_engine(tiny_llama, plugins=[exact_attention, Faulty()], **options) as engine:
        results = engine.generate(None, GREEDY, PROMPTS, **LOGPROBS)
    reference = Reference(tiny_llama)
    for prompt, result in zip(PROMPTS, results, strict=True):
        reference.assert_matches(prompt, result)
    found = [r.getMessage() for r in caplog.records if r.name == exact_attention.logger.name]
    wrong = ["forgetful is off by 1 in decode, for 1 queries and 203 keys."]
    assert found == (wrong if other == "forgetful" else [])
