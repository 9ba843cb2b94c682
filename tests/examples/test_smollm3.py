import pytest

from examples.plugins import smollm3
from graftwork import testing
from graftwork.api import ConfigurationError
from tests.support.adapters import MIXED, Tuned
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import GREEDY, small_engine
from tests.support.reference import LOGPROBS, Reference

PROMPT = list(range(40))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    sizes = {"num_hidden_layers": 4, "pad_token_id": None}
    return write_checkpoint(tmp_path_factory.mktemp("smollm3"), "smollm3", **sizes)


@pytest.mark.full
class TestSmolLM3(testing.ModelContract):
    provider = "smollm3"
    plugins = [smollm3]

    @pytest.fixture
    def reference(self, checkpoint):
        return Reference(checkpoint).logits


def test_it_is_chosen_for_its_architecture_and_matches_transformers(checkpoint):
    with small_engine(checkpoint, plugins=[smollm3]) as engine:
        assert engine.get_server_info()["model_impl"] == "smollm3"
        result = engine.generate(None, GREEDY, PROMPT, **LOGPROBS)
    Reference(checkpoint).assert_matches(PROMPT, result)


@pytest.mark.full
def test_it_takes_adapters(checkpoint, tmp_path):
    tuned = Tuned(Reference(checkpoint), tmp_path, **MIXED["all"])
    with small_engine(checkpoint, plugins=[smollm3], lora_paths=[f"a={tuned.path}"]) as engine:
        result = engine.generate(None, GREEDY, PROMPT, lora_path="a", **LOGPROBS)
    tuned.assert_matches(PROMPT, result)


@pytest.mark.full
def test_it_can_be_quantized(checkpoint):
    with small_engine(checkpoint, plugins=[smollm3], quantization="w8a8_int8") as engine:
        result = engine.generate(None, GREEDY, PROMPT, return_logprob=True)
    Reference(checkpoint).assert_matches(PROMPT, result, tolerance=0.3)


@pytest.mark.full
@pytest.mark.parametrize(
    "override", [{"use_sliding_window": True}, {"rope_scaling": {"type": "yarn", "factor": 2}}]
)
def test_a_variant_that_it_lacks_is_refused(checkpoint, override):
    with pytest.raises(ConfigurationError, match="model_impl=transformers"):
        small_engine(checkpoint, plugins=[smollm3], json_model_override_args=override)
