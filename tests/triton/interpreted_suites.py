"""The Triton providers' tests. `test_without_a_gpu.py` runs them with the interpreter on.

Its bfloat16 arithmetic is wrong, so that type is left to `tests/gpu`.
"""

import pytest

from graftwork.testing import attention, kernels, kv_writes, packed_kernels, sampling
from tests.support.parity import branching_prompts, check_greedy, open_engine
from tests.support.reference import Reference

SHARE_EVERYTHING = {"shared_prefix_min_saving": 0}


class TestKernels(kernels.KernelContract):
    provider = "triton"


class TestKVWrites(kv_writes.KVWriteContract):
    provider = "triton"


class TestPackedKernels(packed_kernels.PackedKernelContract):
    provider = "triton"


class TestAttention(attention.AttentionContract):
    provider = "triton"
    options = SHARE_EVERYTHING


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
