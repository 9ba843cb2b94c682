"""What the CPU's recordings do with PyTorch's ops."""

import pytest
import torch

from graftwork.api import PlatformContext
from graftwork_hardware_cpu.platform import CpuPlatform


@pytest.fixture
def recorder():
    recorder = CpuPlatform(PlatformContext()).recorder
    recorder.pays = True
    with torch.inference_mode():
        yield recorder


def test_intermediate_results_share_memory_between_layers_and_recordings(recorder):
    x, addresses = torch.randn(16, 8, 8), set()

    def chain(size):
        result = x[:size]
        for _ in range(20):
            best, order = (result.mT * 1.01).sort(stable=True)
            result = torch.empty_like(best).copy_(best.gather(2, order)).tanh_()
            addresses.update(each.data_ptr() for each in (best, order, result))
        return result.sum()

    replays = {size: recorder.record(lambda size=size: chain(size)) for size in range(9, 17)}
    assert len(addresses) <= 8
    for size, replay in replays.items():
        x.normal_()
        assert torch.equal(replay(), chain(size))


def test_a_view_keeps_its_memory_from_being_lent_again(recorder):
    x = torch.ones(4, 16)

    def step():
        column = (x + 1).T[3]
        return column + sum((x * n)[:, 0] for n in range(5))

    replay = recorder.record(step)
    x.normal_()
    assert replay is not step
    assert torch.equal(replay(), step())


@pytest.mark.parametrize(
    "follow",
    [
        lambda x, n: x.narrow(0, n[0], 1) * 1,
        lambda x, n: x.tensor_split(n)[0].sum(),
        lambda x, n: x[torch.where(x < n)].sum(),
        lambda x, n: x[(x < n).nonzero(as_tuple=True)].sum(),
        lambda x, n: x.repeat_interleave(n).sum(),
        lambda x, n: x[: n[0]].sum(),
        lambda x, n: x[n[0]] * 1,
        lambda x, n: torch.arange(n[0]).sum(),
        lambda x, n: torch.nn.functional.one_hot(n).cumsum(1).numel() * x,
        lambda x, n: x.clamp(max=n).unique().sum(),
        lambda x, n: x.masked_select(x < n).sum(),
    ],
)
def test_a_step_whose_shapes_follow_its_values_is_never_stale(recorder, follow):
    x, n = torch.arange(8.0), torch.tensor([2])
    replay = recorder.record(lambda: follow(x, n))
    n += 3
    assert torch.equal(replay(), follow(x, n))
