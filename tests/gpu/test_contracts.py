"""The GPU's providers pass their suites."""

from importlib.util import find_spec

import numpy as np
import pytest

from graftwork.testing import (
    ProfilerContract,
    attention,
    hardware,
    kernels,
    kv_writes,
    packed_kernels,
    sampling,
)
from tests.contract import test_poolers


class OnCuda:
    device = "cuda"
    dtype = "bfloat16"


class TestPlatform(OnCuda, hardware.PlatformContract):
    provider = "cuda"

    def test_a_step_that_waits_for_the_device_runs_unrecorded(self, platform, recorder, caplog):
        buffer = platform.upload(np.ones(4, np.float32))
        replays = []
        for step in (lambda: buffer * buffer.sum().item(), lambda: buffer * 8):
            step()
            replays.append(recorder.record(step))
        buffer.fill_(2)
        assert [platform.download(replay()).wait()[0] for replay in replays] == [16, 16]
        assert caplog.text.count("can't be captured") == 1


class TestKernels(OnCuda, kernels.KernelContract):
    provider = "triton"


class TestKVWrites(OnCuda, kv_writes.KVWriteContract):
    provider = "triton"


class TestPackedKernels(OnCuda, packed_kernels.PackedKernelContract):
    provider = "triton"


class TestAttention(OnCuda, attention.AttentionContract):
    provider = "triton"
    options = {"shared_prefix_min_saving": 0}


class TestSampler(OnCuda, sampling.SamplerContract):
    provider = "triton"


class TestPooler(OnCuda, test_poolers.TestEveryMode):
    pass


class TestProfiler(OnCuda, ProfilerContract):
    provider = "torch"


class TestTorchSampler(OnCuda, sampling.SamplerContract):
    provider = "torch"


@pytest.mark.skipif(not find_spec("flashinfer"), reason="needs the flashinfer extra")
@pytest.mark.timeout(900)
class TestFlashInfer(OnCuda, attention.AttentionContract):
    provider = "flashinfer"


class TestFlashInferOnHopper(TestFlashInfer):
    provider = "fa3"
