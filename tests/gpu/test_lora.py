"""LoRA's kernels, and mixed batches against PEFT under graphs and overlap."""

import pytest

from tests.gpu.test_engine import TOLERANCE, forest, open_engine
from tests.support import adapters
from tests.support.adapters import MIXED, check_mixed, lora_paths, write_mixed
from tests.support.reference import Reference

FEW_GRAPHS = {"cuda_graph_bs": [1, 4, 16, 32], "piecewise_cuda_graph_tokens": [64, 256]}


@pytest.fixture(scope="module")
def mixed(sized, tmp_path_factory):
    pytest.importorskip("peft")
    base = Reference(sized("llama"), device="cuda")
    return write_mixed(base, tmp_path_factory.mktemp("adapters"), MIXED)


class TestTriton(adapters.PeftContract):
    provider = "triton"
    device = "cuda"
    dtype = "bfloat16"
    sizes = (1024, 2816)
    ranks = (16,) * 8


class TestTritonInOddSizes(TestTriton):
    sizes = (456, 1210)
    ranks = (16, 3, 40)
    token_counts = (200,)


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_a_mixed_batch_matches_peft(sized, mixed, backend):
    options = {"lora_paths": lora_paths(mixed), "max_loras_per_batch": 4, "lora_backend": backend}
    prompts = sorted(forest(), key=len)
    with open_engine(sized("llama"), **FEW_GRAPHS, **options) as engine:
        check_mixed(engine, mixed, [prompts[1], prompts[-1]], 12, tolerance=TOLERANCE)
        check_mixed(engine, mixed, prompts[1:2], 4, tolerance=TOLERANCE, logprob_start_len=0)
        check_mixed(engine, {None: mixed[None]}, prompts[:2], 4, tolerance=TOLERANCE)
        with pytest.raises(AssertionError):  # The tolerance tells an adapter from the base.
            check_mixed(engine, {"all": mixed[None]}, prompts[-1:], 12, tolerance=TOLERANCE)
