"""The CPU platform and the PyTorch providers pass their suites."""

from graftwork.testing import attention, hardware, kernels, sampling


class TestCpu(hardware.PlatformContract):
    provider = "cpu"


class TestTorchKernels(kernels.KernelContract):
    provider = "torch"


class TestTorchKernelsInBfloat16(TestTorchKernels):
    dtype = "bfloat16"


class TestTorchKernelsInFloat16(TestTorchKernels):
    dtype = "float16"


class TestTorchAttention(attention.AttentionContract):
    provider = "torch_native"


class TestTorchAttentionInBfloat16(TestTorchAttention):
    dtype = "bfloat16"


class TestTorchSampler(sampling.SamplerContract):
    provider = "torch"
