"""The ends of the range of random numbers, which no statistical test reaches."""

import math

import pytest
import torch

from graftwork.api import PlatformContext, SamplerContext
from graftwork.testing.sampling import Bench, Request
from graftwork.testing.tensors import Tensors
from graftwork_hardware_cpu.platform import CpuPlatform
from graftwork_sampling_torch import noise, sampler


def test_seed_zero_gives_the_splitmix64_sequence():
    """A change here would change every seeded output."""
    known = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    drawn = noise.uniform(torch.zeros(3, dtype=torch.int64), torch.arange(3, dtype=torch.int32))
    assert drawn.tolist() == [(bits >> 11) / 2**53 for bits in known]


@pytest.mark.parametrize(("point", "expected"), [(0.0, [1, 2]), (1 - 2**-53, [4, 3])])
def test_the_ends_of_the_range_skip_excluded_tokens(monkeypatch, point, expected):
    monkeypatch.setattr(sampler, "uniform", lambda seeds, _: seeds.double().fill_(point))
    platform = CpuPlatform(PlatformContext())
    context = SamplerContext(platform=platform, vocab_size=6)
    bench = Bench(sampler.TorchSampler(context), Tensors(platform, torch.float32))
    logits = torch.tensor([-math.inf, 0, 2, 1, 0, -math.inf])
    assert bench.draw([Request(logits), Request(logits, top_k=2)]) == expected
