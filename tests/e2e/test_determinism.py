"""With `enable_deterministic_inference`, a request's results are the same to the bit."""

import pytest

from graftwork import Engine
from graftwork.api import ConfigurationError, Provider, hookimpl
from tests.support.checkpoints import VOCAB_SIZE, edit_weights, write_checkpoint
from tests.support.deferred import Deferred
from tests.support.determinism import Baseline, DeterminismSuite, make_probes
from tests.support.parity import branching_prompts, check_greedy, open_engine
from tests.support.reference import Reference

CPU = {"device": "cpu", "in_process": True}


def case(model, dtype, *marks):
    return pytest.param((model, dtype), id=f"{model}-{dtype}", marks=marks)


class TestCpu(DeterminismSuite):
    @pytest.fixture(
        scope="class",
        params=[
            case("qwen2", "float32"),
            case("qwen3", "bfloat16"),
            case("llama", "float32", pytest.mark.full),
            case("mistral", "float32", pytest.mark.full),
            case("qwen3", "float32", pytest.mark.full),
            case("llama", "float16", pytest.mark.full),
            case("llama-biases", "bfloat16", pytest.mark.full),
            case("llama-gelu", "float32", pytest.mark.full),
            case("llama-gelu-tanh", "float32", pytest.mark.full),
            case("llama-wide-heads", "float32", pytest.mark.full),
        ],
    )
    @classmethod
    def keywords(cls, request, variant):
        model, dtype = request.param
        return CPU | {"model_path": variant(model), "dtype": dtype}


@pytest.mark.full
class TestLongPrompts(DeterminismSuite):
    scale = 5

    @pytest.fixture(scope="class")
    @classmethod
    def keywords(cls, variant):
        return CPU | {"model_path": variant("qwen2"), "dtype": "float32"}


@pytest.mark.full
class TestDeferred(DeterminismSuite):
    @pytest.fixture(scope="class")
    @classmethod
    def keywords(cls, tiny_llama):
        return Deferred().keywords | {"model_path": tiny_llama}


@pytest.mark.full
class TestSmolLM(DeterminismSuite):
    new_tokens = 12

    @pytest.fixture(scope="class")
    @classmethod
    def keywords(cls, smollm):
        return CPU | {"model_path": smollm, "dtype": "float32"}


@pytest.mark.full
class TestThreeRanks(DeterminismSuite):
    """Two terms give the same sum in either order."""

    @pytest.fixture(scope="class")
    @classmethod
    def keywords(cls, variant):
        return {"device": "cpu", "model_path": variant("mixtral"), "tp_size": 3}


def test_tied_top_logprobs_go_by_id_whatever_a_neighbour_asks_for(tmp_path):
    path = write_checkpoint(tmp_path, tokenizer=False)
    head = "lm_head.weight"
    edit_weights(path, lambda w: w | {head: w[head][:16].repeat(VOCAB_SIZE // 16, 1)})
    with open_engine(path, "cpu", enable_deterministic_inference=True) as (engine, _):
        baseline = Baseline(engine, make_probes(scale=1, new_tokens=4))
        meta = baseline.check(engine, score_prompts=True)[0]
    for chosen, top in zip(meta["output_token_logprobs"], meta["output_top_logprobs"], strict=True):
        assert [entry[1] for entry in top] == [chosen[1], chosen[1] + 16, chosen[1] + 32]


def test_without_the_option_the_bits_differ(tiny_llama):
    with open_engine(tiny_llama, "cpu") as (engine, _):
        baseline = Baseline(engine, make_probes(scale=1, new_tokens=8))
        with pytest.raises(AssertionError, match=r"logprobs\[\d+\]"):
            baseline.check(engine, score_prompts=True)


@pytest.mark.parametrize(("model", "platform"), [("qwen3", "cpu"), ("qwen2", "deferred")])
def test_the_results_still_match_transformers(variant, model, platform):
    path = variant(model)
    with open_engine(path, platform, enable_deterministic_inference=True) as (engine, _):
        check_greedy(engine, Reference(path), branching_prompts(), 8, logprob_start_len=0)


class Undeclared:
    """The usual providers under another name, without the capability."""

    @hookimpl
    def graftwork_models(self):
        yield Provider("plain", "graftwork_models_standard.architectures:Llama")

    @hookimpl
    def graftwork_attention_backends(self):
        yield Provider("plain", "graftwork_attention_torch_native.backend:TorchAttention")

    @hookimpl
    def graftwork_kernels(self):
        yield Provider("plain", "graftwork_kernels_torch.ops:TorchKernels")

    @hookimpl
    def graftwork_samplers(self):
        yield Provider("plain", "graftwork_sampling_torch.sampler:TorchSampler")


@pytest.mark.parametrize(
    "option",
    [
        "model_impl",
        "attention_backend",
        "decode_attention_backend",
        "deterministic_attention_backend",
        "kernel_backend",
        "sampling_backend",
    ],
)
def test_a_provider_that_does_not_promise_it_is_refused(tiny_llama, option):
    options = {"plugins": [Undeclared()], "enable_deterministic_inference": True, option: "plain"}
    with pytest.raises(ConfigurationError, match=r"plain.* isn't deterministic"):
        Engine(model_path=tiny_llama, skip_tokenizer_init=True, **CPU, **options)


def test_its_attention_option_is_refused_without_it(tiny_llama):
    with pytest.raises(ConfigurationError, match="needs enable_deterministic_inference"):
        Engine(model_path=tiny_llama, deterministic_attention_backend="torch_native", **CPU)
