"""The test platform really hides results, or the tests that rely on it would prove nothing."""

import numpy as np
import pytest
import torch

from graftwork.api import PlatformContext
from tests.support.deferred import Counters, DeferredPlatform
from tests.support.launch_queue import immediately


@pytest.fixture
def counters():
    return Counters()


@pytest.fixture(params=[torch.inference_mode, torch.no_grad])
def platform(request, counters):
    platform = DeferredPlatform(PlatformContext(), counters)
    with request.param(), platform.activate():
        platform.kv_budget(lambda: None)
        yield platform


def peek(tensor):
    with immediately():
        return tensor.tolist()


def test_work_runs_only_up_to_the_download_waited_for(platform, counters):
    doubled = platform.upload(np.float32([[1, 2], [3, 4]])).T.reshape(-1) * 2
    download = platform.download(doubled)
    later = doubled + 1
    assert np.isnan(peek(doubled)).all()
    assert download.wait().tolist() == [2, 6, 4, 8]
    assert np.isnan(peek(later)).all()
    platform.synchronize()
    assert peek(later) == [3, 7, 5, 9]
    assert counters.hidden_syncs == []


def test_an_upload_is_a_snapshot_but_borrowed_host_memory_is_not(platform):
    array = np.float32([1])
    uploaded, borrowed = platform.upload(array), torch.from_numpy(array).clone()
    array[0] = 2
    assert platform.download(torch.cat([uploaded, borrowed])).wait().tolist() == [1, 2]


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x[1].item(),
        lambda x: x.tolist()[1],
        lambda x: x.numpy()[1],
        lambda x: peek(x.nonzero())[0][0],
        lambda x: peek(x[x > 0])[0],
        lambda x: bool(x.any()),
    ],
)
def test_hidden_syncs_are_counted(platform, counters, read):
    assert read(torch.arange(2)) == 1
    assert len(counters.hidden_syncs) == 1


def test_a_replay_reads_the_same_buffers_without_running_python(platform):
    buffer, host = torch.ones(1), {"factor": 2}
    replay = platform.recorder.record(lambda: buffer * host["factor"])
    host["factor"] = 100
    platform.upload(np.float32([5]), buffer)
    assert platform.download(replay()).wait().tolist() == [10]


def test_an_interrupt_runs_its_python_in_each_replay(platform):
    buffer, host = torch.ones(1), {"term": 0}

    def step():
        doubled = buffer * 2
        platform.recorder.interrupt(lambda: doubled.add_(host["term"]))
        return doubled * 10

    replay = platform.recorder.record(step)
    for host["term"] in (1, 2):
        assert platform.download(replay()).wait().tolist() == [(2 + host["term"]) * 10]


def test_a_result_is_lost_at_the_next_replay(platform):
    buffer = torch.ones(1)
    first, second = (platform.recorder.record(lambda: buffer * 2) for _ in range(2))
    result = first()
    second()
    assert np.isnan(platform.download(result).wait()).all()


def test_a_recording_may_not_sync_or_upload(platform):
    with pytest.raises(RuntimeError, match="being recorded"):
        platform.recorder.record(lambda: torch.ones(1).item())
    with pytest.raises(RuntimeError, match="upload"):
        platform.recorder.record(lambda: platform.upload(np.ones(1)))
