"""The CPU platform and the PyTorch providers pass their suites."""

import pytest

from graftwork.testing import attention, hardware, kernels, kv_writes, packed_kernels, sampling
from tests.support.deferred import Deferred


class OnDeferred:
    """Runs a suite where work is queued and can be recorded, as on an accelerator."""

    plugins = (Deferred(),)
    device = "deferred"


class TestCpu(hardware.PlatformContract):
    provider = "cpu"


class TestTorchKernels(kernels.KernelContract):
    provider = "torch"


class TestTorchKernelsInBfloat16(TestTorchKernels):
    dtype = "bfloat16"


@pytest.mark.full
class TestTorchKernelsInFloat16(TestTorchKernels):
    dtype = "float16"


class TestTorchKVWrites(kv_writes.KVWriteContract):
    provider = "torch"
    dtype = "float16"


class TestTorchPackedKernels(packed_kernels.PackedKernelContract):
    provider = "torch"


class TestTorchAttention(attention.AttentionContract):
    provider = "torch_native"


class TestTorchAttentionInBfloat16(TestTorchAttention):
    dtype = "bfloat16"


class TestTorchSampler(sampling.SamplerContract):
    provider = "torch"


class TestDeferredPlatform(OnDeferred, hardware.PlatformContract):
    provider = "deferred"


class TestTorchSamplerRecorded(OnDeferred, TestTorchSampler):
    draws = 512


@pytest.mark.full
class TestTorchKernelsDeferred(OnDeferred, TestTorchKernels):
    pass


@pytest.mark.full
class TestTorchAttentionDeferred(OnDeferred, TestTorchAttention):
    pass


@pytest.mark.full
class TestFixedAttention(OnDeferred, attention.AttentionContract):
    provider = "fixed"
