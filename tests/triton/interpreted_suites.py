"""The Triton providers' tests. `test_without_a_gpu.py` runs them with the interpreter on.

Its bfloat16 arithmetic is wrong, so that type is left to `tests/gpu`.
"""

from dataclasses import replace

import pytest

from graftwork.testing import attention, kernels, kv_writes, packed_kernels, sampling
from graftwork_kernels_triton import provider as triton_kernels
from tests.support import adapters
from tests.support.adapters import check_mixed, lora_paths, write_mixed
from tests.support.parity import branching_prompts, check_greedy, open_engine
from tests.support.reference import Reference
from tests.triton import interpreter

interpreter.mend()

SHARE_EVERYTHING = {"shared_prefix_min_saving": 0}


class TestKernels(kernels.KernelContract):
    provider = "triton"


class TestKVWrites(kv_writes.KVWriteContract):
    provider = "triton"


class TestPackedKernels(packed_kernels.PackedKernelContract):
    provider = "triton"

    @pytest.fixture(autouse=True)
    def _only_long_rows(self, packing, request):
        """The other cases turn that matrix round, and thousands of programs take an hour here."""
        reads_them = ("logits", "attention_input", "gated_projection")
        if packing == "int4-long" and not any(case in request.node.name for case in reads_them):
            pytest.skip("It has too many rows for the interpreter.")


class TestFp8Products(TestPackedKernels):
    """As on the GPUs whose matrix units take e4m3."""

    @pytest.fixture(autouse=True)
    def _multiply_fp8(self, packing, monkeypatch):
        if not (packing.startswith("e4m3") and packing.endswith("rounding")):
            pytest.skip("Its kernels are the same.")
        gpu = replace(triton_kernels.describe(None), multiplies_fp8=True)
        monkeypatch.setattr(triton_kernels, "describe", lambda device: gpu)


class TestAttention(attention.AttentionContract):
    provider = "triton"
    options = SHARE_EVERYTHING


class TestLora(adapters.PeftContract):
    provider = "triton"
    options = {"kernel_backend": "triton"}
    sizes = (136, 20)
    ranks = (16, 3)
    token_counts = (3,)


class TestLoraInSplitSums(TestLora):
    sizes = (520, 300)
    ranks = (16, 3, 40)
    token_counts = (1, 140)


class TestLoraInHighTiles(TestLora):
    sizes = (16, 8)
    token_counts = (1030,)


class TestSampler(sampling.SamplerContract):
    provider = "triton"
    draws = 256


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_engine_matches_transformers(variant, name):
    chosen = dict.fromkeys(["kernel_backend", "attention_backend", "sampling_backend"], "triton")
    with open_engine(variant(name), "cpu", **chosen, **SHARE_EVERYTHING) as (engine, _):
        check_greedy(engine, Reference(variant(name)), branching_prompts()[:5], 5)


def test_sliding_layers_write_to_their_own_pool(variant):
    chosen = dict.fromkeys(["kernel_backend", "attention_backend"], "triton")
    options = {"page_size": 4, "swa_full_tokens_ratio": 0.04, "chunked_prefill_size": 24}
    with open_engine(variant("qwen2"), "cpu", **chosen, **options) as (engine, _):
        check_greedy(engine, Reference(variant("qwen2")), branching_prompts()[:1], 5)


def test_recurrent_layers_match_transformers(variant):
    path, options = variant("qwen3_next"), {"kernel_backend": "triton", "chunked_prefill_size": 40}
    with open_engine(path, "cpu", **options) as (engine, _):
        check_greedy(engine, Reference(path), branching_prompts()[:2], 3)


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_adapters_match_those_in_torch(variant, tmp_path, quantization):
    path, prompts = variant("qwen3"), branching_prompts()[3:4]
    mixed = write_mixed(Reference(path), tmp_path)
    options = {"lora_paths": lora_paths(mixed), "quantization": quantization}
    scores, tolerance = [], float("inf") if quantization else 2e-3  # PEFT's base is not packed.
    for backend in ("torch", "triton"):
        chosen = {"kernel_backend": backend, "lora_backend": backend}
        with open_engine(path, "cpu", **options, **chosen) as (engine, _):
            results = check_mixed(engine, mixed, prompts, 3, tolerance=tolerance)
        entries = (result["meta_info"]["output_token_logprobs"] for [result] in results.values())
        scores.append([entry[0] for each in entries for entry in each])
    assert scores[1] == pytest.approx(scores[0], abs=2e-3)
