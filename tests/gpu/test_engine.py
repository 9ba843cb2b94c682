"""Whole engines in bfloat16, with graphs and overlap on unless a test says otherwise."""

import functools
import random
from contextlib import contextmanager
from importlib.util import find_spec

import pytest
import torch

from graftwork import Engine
from tests.gpu.checkpoints import FAMILIES, HYBRIDS, SIZED, VOCAB_SIZE
from tests.support.determinism import DeterminismSuite
from tests.support.input_embeds import check_embeds
from tests.support.parity import assert_no_page_lost, check_greedy
from tests.support.reference import Reference
from tests.support.rollouts import run_trainer_loop

# Of a logprob, against float32. `test_a_small_mistake_is_noticed` shows that it is tight enough.
TOLERANCE = 0.25
SMALL = {
    "skip_tokenizer_init": True,
    "max_total_tokens": 32768,
    "max_running_requests": 48,
    "chunked_prefill_size": 1024,
    "piecewise_cuda_graph_max_tokens": 256,
    "prefill_attention_backend": "triton",
    "shared_prefix_min_saving": 0,
    "in_process": True,
}


@contextmanager
def open_engine(path, **options):
    with Engine(model_path=path, **SMALL | options) as engine:
        yield engine
        assert_no_page_lost(engine)


@pytest.fixture(scope="module")
def reference(sized):
    return functools.cache(lambda name: Reference(sized(name), device="cuda"))


def draw(rng, count):
    return [rng.randrange(VOCAB_SIZE) for _ in range(count)]


def forest(seed=0):
    """Unequal groups under a common root, and loners, that end all round the page edges."""
    rng = random.Random(seed)
    root = draw(rng, 160)
    documents = [root + draw(rng, length) for length in (700, 16, 333)]
    prompts = [
        document + draw(rng, rng.randrange(1, 40))
        for document, size in zip(documents, (23, 2, 6), strict=True)
        for _ in range(size)
    ]
    prompts += [draw(rng, length) for length in (1, 15, 16, 17, 127, 128, 129, 1500)]
    rng.shuffle(prompts)
    return prompts


def check(engine, reference, prompts, new_tokens=40, **keywords):
    return check_greedy(engine, reference, prompts, new_tokens, tolerance=TOLERANCE, **keywords)


@pytest.mark.parametrize("name", SIZED | FAMILIES)
def test_matches_transformers(sized, reference, name):
    with open_engine(sized(name)) as engine:
        info = engine.get_server_info()
        assert (info["device"], info["dtype"]) == ("cuda", "bfloat16")
        assert info["kernel_backend"] == info["decode_attention_backend"] == "triton"
        assert not info["disable_overlap_schedule"]
        check(engine, reference(name), forest())
        [again] = check(engine, reference(name), [max(forest(), key=len)])
        assert again["cached_tokens"] == 0 if name in HYBRIDS else again["cached_tokens"] > 1000
        check(engine, reference(name), [draw(random.Random(1), 1300)], logprob_start_len=0)


PLAIN = {
    "kernel_backend": "torch",
    "sampling_backend": "torch",
    "prefill_attention_backend": "torch_native",
    "decode_attention_backend": "torch_native",
}
VARIATIONS = {
    "no graphs or overlap": {"disable_cuda_graph": True, "disable_overlap_schedule": True},
    "no sharing": {"disable_shared_prefix_attention": True, "enable_mixed_chunk": False},
    "small chunks": {"chunked_prefill_size": 100, "cuda_graph_bs": [3, 20]},
    "long chunks": {"chunked_prefill_size": 8192, "disable_radix_cache": True},
    "plain providers in graphs": PLAIN,
    "float16": {"dtype": "float16", "page_size": 1},
    "child process": {"in_process": False},
}


@pytest.mark.parametrize("variation", VARIATIONS)
def test_other_paths_match_too(sized, reference, variation):
    with open_engine(sized("llama"), **VARIATIONS[variation]) as engine:
        check(engine, reference("llama"), forest())


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_the_transformers_fallback(sized, reference, name):
    with open_engine(sized(name), model_impl="transformers") as engine:
        assert engine.get_server_info()["model_impl"] == "transformers"
        check(engine, reference(name), forest())


def test_input_embeds(sized, reference):
    llama = reference("llama")
    table = llama.model.get_input_embeddings().weight.detach()
    with open_engine(sized("llama")) as engine:
        check_embeds(engine, llama, [table[:3], table[10:310]], tolerance=TOLERANCE)
        check(engine, llama, forest())


@pytest.mark.skipif(not find_spec("flashinfer"), reason="needs the flashinfer extra")
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("prefill", "decode"), [("fa3", "triton"), ("flashinfer", "flashinfer")])
def test_flashinfer_matches_too(sized, reference, prefill, decode):
    if prefill == "fa3" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    chosen = {"prefill_attention_backend": prefill, "decode_attention_backend": decode}
    with open_engine(sized("llama"), **chosen) as engine:
        check(engine, reference("llama"), forest())


def test_a_steady_step_never_blocks_on_the_stream(sized):
    """The loop waits only for the event after a step's download, which this mode allows."""
    kinds = [{"temperature": 0}, {"temperature": 0.8, "top_p": 0.9}] * 4
    parameters = [kind | {"max_new_tokens": 40, "ignore_eos": True} for kind in kinds]
    with open_engine(sized("llama")) as engine:
        engine.generate(input_ids=forest(1)[:8], sampling_params=parameters)
        torch.cuda.set_sync_debug_mode("error")
        try:
            results = engine.generate(input_ids=forest(2)[:8], sampling_params=parameters)
            with pytest.raises(RuntimeError, match="synchronizing"):
                torch.ones(1, device="cuda").item()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert [len(result["output_ids"]) for result in results] == [40] * 8


def test_a_handful_of_users_on_large_matrices(sized, reference):
    with open_engine(sized("llama-wide")) as engine:
        for count in (2, 5, 16):
            check(engine, reference("llama-wide"), forest(count)[:count], 8)


def test_long_prompts_in_wide_tiles(sized, reference):
    prompts = [draw(random.Random(length), length) for length in (3001, 2048, 700)]
    with open_engine(sized("qwen3"), chunked_prefill_size=4096) as engine:
        check(engine, reference("qwen3"), prompts, 4, logprob_start_len=0)


def test_retraction(sized, reference):
    rng = random.Random(0)
    with open_engine(sized("llama"), max_total_tokens=1024, schedule_conservativeness=0) as engine:
        metas = check(engine, reference("llama"), [draw(rng, 90) for _ in range(12)], 100)
    assert sum(meta["num_retractions"] for meta in metas)


def test_recurrent_state_in_recorded_mixed_steps_and_reused_rows(sized, reference):
    rng, name = random.Random(0), "qwen3_5_text"
    prompts = [draw(rng, length) for length in (2, 199, 1, 90, 33, 150, 64, 3, 101, 17)]
    with open_engine(sized(name), chunked_prefill_size=100, max_running_requests=4) as engine:
        check(engine, reference(name), prompts, 12, logprob_start_len=0)


def test_a_small_mistake_is_noticed(sized, reference):
    wrong = {"sliding_window": SIZED["mistral"]["sliding_window"] + 1}
    with (
        open_engine(sized("mistral"), json_model_override_args=wrong) as engine,
        pytest.raises(AssertionError, match=r"logprob|Token"),
    ):
        check(engine, reference("mistral"), forest())


def test_closing_returns_the_memory(sized):
    path, held = sized("llama"), []
    for _ in range(2):
        with open_engine(path, max_total_tokens=500_000) as engine:
            engine.generate(input_ids=[1, 2, 3], sampling_params={"max_new_tokens": 4})
            during = torch.cuda.memory_reserved()
        held.append(torch.cuda.memory_reserved())
        assert during - held[-1] > 2**29
    assert held[1] - held[0] < 2**27


def test_a_trainer_loop_with_graphs(sized):
    # A faster rate makes a model of this width certain of its outputs, which then stop changing.
    run_trainer_loop(sized("qwen2"), tolerance=TOLERANCE, learning_rate=2e-4, **SMALL)


def test_released_memory_goes_back_to_the_driver(sized):
    with open_engine(sized("llama"), max_total_tokens=500_000, enable_memory_saver=True) as engine:
        usage = engine.get_server_info()["internal_states"][0]["memory_usage"]
        before = torch.cuda.memory_reserved()
        engine.release_memory_occupation()
        assert before - torch.cuda.memory_reserved() >= usage["kvcache"] * 2**30


class TestDeterminism(DeterminismSuite):
    scale = 8

    @pytest.fixture(scope="class", params=["llama", "qwen3"])
    @classmethod
    def keywords(cls, sized, request):
        return {
            "model_path": sized(request.param),
            "max_running_requests": 16,
            "piecewise_cuda_graph_max_tokens": 256,
            "in_process": True,
        }
