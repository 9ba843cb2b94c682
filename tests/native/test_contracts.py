"""The native providers pass their suites, on each instruction set that this machine has."""

import os

import pytest
import torch

from graftwork.registry import Setup
from graftwork.testing import attention, kernels, packed_kernels, sampling
from graftwork_kernels_native import compiler

BEST, *OTHERS = compiler.instruction_sets()
# PyTorch's idle threads spin, which would hold up the quick tests in other processes.
THREADS = 1 if "PYTEST_XDIST_WORKER" in os.environ else 3


class Native:
    provider = "native"

    @pytest.fixture(autouse=True)
    def _several_threads(self):
        before = torch.get_num_threads()
        torch.set_num_threads(THREADS)
        yield
        torch.set_num_threads(before)

    @pytest.fixture(
        autouse=True, params=[BEST, *(pytest.param(x, marks=pytest.mark.full) for x in OTHERS)]
    )
    def _discover(self, request):
        self.engine_setup = Setup({"device": "cpu", "cpu_instructions": request.param})


class TestKernels(Native, kernels.KernelContract):
    pass


class TestKernelsInBfloat16(TestKernels):
    dtype = "bfloat16"


@pytest.mark.full
class TestPackedKernels(Native, packed_kernels.PackedKernelContract):
    pass


class TestPackedKernelsInBfloat16(Native, packed_kernels.PackedKernelContract):
    dtype = "bfloat16"


class TestAttention(Native, attention.AttentionContract):
    pass


class TestAttentionInBfloat16(TestAttention):
    dtype = "bfloat16"


class TestSampler(Native, sampling.SamplerContract):
    pass
