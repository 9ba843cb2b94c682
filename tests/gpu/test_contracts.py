"""The GPU's providers pass their suites."""

from importlib.util import find_spec

import pytest

from graftwork.testing import attention, hardware, kernels, sampling


class OnCuda:
    device = "cuda"
    dtype = "bfloat16"


class TestPlatform(OnCuda, hardware.PlatformContract):
    provider = "cuda"


class TestKernels(OnCuda, kernels.KernelContract):
    provider = "triton"


class TestAttention(OnCuda, attention.AttentionContract):
    provider = "triton"
    options = {"shared_prefix_min_saving": 0}


class TestSampler(OnCuda, sampling.SamplerContract):
    provider = "triton"


class TestTorchSampler(OnCuda, sampling.SamplerContract):
    provider = "torch"


@pytest.mark.skipif(not find_spec("flashinfer"), reason="needs the flashinfer extra")
@pytest.mark.timeout(900)
class TestFlashInfer(OnCuda, attention.AttentionContract):
    provider = "flashinfer"


class TestFlashInferOnHopper(TestFlashInfer):
    provider = "fa3"
