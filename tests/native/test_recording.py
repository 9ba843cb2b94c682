"""The CPU's recorder: what it replays, and what it leaves to run as it is."""

import numpy as np
import pytest
import torch

from graftwork.api import PlatformContext
from graftwork.testing import hardware
from graftwork_hardware_cpu.platform import CpuPlatform
from graftwork_kernels_native import NativeOptions
from graftwork_kernels_native.library import Library
from graftwork_kernels_native.projection import Projector


class TestCpuWithNativeKernels(hardware.PlatformContract):
    provider = "cpu"

    @pytest.fixture
    def recorder(self, platform):
        Library(platform, NativeOptions()).ask_for_recording()
        return platform.recorder


@pytest.fixture
def platform():
    with torch.inference_mode():
        yield CpuPlatform(PlatformContext())


@pytest.fixture
def project(platform):
    library = Library(platform, NativeOptions())
    library.ask_for_recording()
    return Projector(library, torch.float32)


def test_a_replay_runs_native_and_torch_ops_without_their_python(platform, project):
    table, weight = torch.randn(9, 40), torch.randn(40, 40) / 6
    ids, calls = torch.zeros(2, dtype=torch.int64), []

    def step():
        calls.append(None)
        hidden = table[ids] * 2
        for _ in range(4):
            inner = project(project(hidden, weight, None), weight, None)
            hidden.add_(inner.tanh()[:, :1].expand(2, 40).contiguous())
        return project(hidden, weight, None)

    step()
    replay = platform.recorder.record(step)
    for first in (3, 5):
        ids[0] = first
        expected = step()
        calls.clear()
        assert torch.equal(replay(), expected)
        assert not calls


def test_recordings_share_memory_but_keep_their_results(platform, project):
    x, weight, addresses = torch.randn(1, 64), torch.randn(64, 64) / 8, set()

    def chain(depth):
        result = x
        for _ in range(depth):
            result = project(result, weight, None)
            addresses.add(result.data_ptr())
        return result

    short, long = (platform.recorder.record(lambda n=n: chain(n)) for n in (3, 50))
    assert len(addresses) <= 4
    assert torch.equal(long(), chain(50))
    assert torch.equal(short(), chain(3))


@pytest.mark.parametrize(
    "follow",
    [
        lambda x, platform: x * x.sum().item(),
        lambda x, platform: x * x.tolist()[0],
        lambda x, platform: x * float(x.numpy()[0]),
        lambda x, platform: x + 1 if x[0] > 1 else x,
        lambda x, platform: x[x > 1].sum(),
        lambda x, platform: torch.tensor([1.0, 2.0]).add_(x),
        lambda x, platform: x + platform.upload(np.ones(2, np.float32)),
        lambda x, platform: x * platform.allows_host_work(),
    ],
)
def test_a_step_that_involves_the_host_runs_unrecorded(platform, project, follow):
    x, count = torch.ones(2), torch.zeros(1)

    def step():
        count.add_(1)
        return follow(x, platform)

    assert platform.recorder.record(step) is step
    assert count == 0
