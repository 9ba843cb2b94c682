"""Each suite for device code fails a provider that has one plausible fault.

The suites run in bfloat16 here, where their tolerances are widest.
"""

from dataclasses import replace
from types import ModuleType

import pytest
import torch

from graftwork import layers
from graftwork.api import Capability, PlatformContext, Provider, hookimpl
from graftwork.registry import Setup
from graftwork.registry.kinds import KINDS
from graftwork.testing import attention, hardware, kernels, sampling
from graftwork.testing.tensors import Tensors
from graftwork_attention_torch_native.backend import TorchAttention
from graftwork_hardware_cpu.platform import CpuPlatform
from graftwork_kernels_torch.ops import TorchKernels
from graftwork_sampling_torch.sampler import TorchSampler


def suite_for(contract, target):
    offered = Provider("faulty", target, capabilities={Capability.DETERMINISTIC})
    plugin = ModuleType("faulty")
    setattr(plugin, KINDS[contract.kind].hook, hookimpl(lambda: [offered]))
    suite = contract()
    suite.provider = "faulty"
    suite.engine_setup = Setup({"plugins": [plugin], "device": "cpu"})
    return suite


@pytest.fixture
def tensors():
    return Tensors(CpuPlatform(PlatformContext()), torch.bfloat16)


def test_upload_that_shares_memory():
    class Sharing(CpuPlatform):
        def upload(self, array, into=None):
            return torch.from_numpy(array)

    with pytest.raises(AssertionError):
        hardware.PlatformContract().test_upload_takes_a_snapshot(Sharing(PlatformContext()))


class NoEpsilon(TorchKernels):
    def rms_norm(self, x, weight, eps):
        return super().rms_norm(x, weight, 0.0)


class NoBias(TorchKernels):
    def linear(self, x, weight, bias):
        return super().linear(x, weight, None)


class IgnoresStrides(TorchKernels):
    def gate(self, x, activation):
        return super().gate(x.as_strided(x.shape, (x.shape[1], 1)), activation)


class OverwritesInput(TorchKernels):
    def rms_norm(self, x, weight, eps):
        return x.copy_(super().rms_norm(x, weight, eps))


class CopiesWeightsEarly(TorchKernels):
    def claim(self, block):
        assert isinstance(block, layers.ResidualProjection)
        weight = block.linear.weight.clone()
        return lambda x, hidden: hidden + self.linear(x, weight, block.linear.bias)


@pytest.mark.parametrize(
    ("faulty", "case"),
    [
        (NoEpsilon, kernels.Bench.rms_norm),
        (NoBias, kernels.Bench.attention_input),
        (IgnoresStrides, kernels.Bench.gate),
        (OverwritesInput, kernels.Bench.rms_norm),
        (CopiesWeightsEarly, kernels.Bench.residual_projection),
    ],
)
def test_faulty_kernels(tensors, faulty, case):
    with pytest.raises(AssertionError, match=r"are off by|was changed"):
        suite_for(kernels.KernelContract, faulty).test_matches_the_reference(tensors, "odd", case)


def test_kernels_that_depend_on_the_batch(tensors):
    class Drifting(TorchKernels):
        def linear(self, x, weight, bias):
            return super().linear(x, weight, bias) * (1.01 if len(x) == 1 else 1)

    suite = suite_for(kernels.KernelContract, Drifting)
    with pytest.raises(AssertionError, match="A batch of 1 differs"):
        suite.test_deterministic_result_ignores_the_batch(tensors, "odd", kernels.Bench.linear)


def window_too_wide(context):
    spec = replace(context.spec, window=context.spec.window + 1)
    backend = TorchAttention(replace(context, spec=spec))
    return Disguised(context, backend)


def usual_scale(context):
    spec = replace(context.spec, scale=context.spec.head_dim**-0.5)
    return Disguised(context, TorchAttention(replace(context, spec=spec)))


class Disguised:
    def __init__(self, context, backend):
        self.context, self.prepare, self.attend = context, backend.prepare, backend.attend


class MasksByMultiplying(TorchAttention):
    def attend(self, queries, kv, out):
        super().attend(queries, kv, out)
        out += 0 * kv.values[0, 0, 0]


@pytest.mark.parametrize("faulty", [window_too_wide, usual_scale, MasksByMultiplying])
def test_faulty_attention(tensors, faulty):
    suite = suite_for(attention.AttentionContract, faulty)
    with pytest.raises(AssertionError, match="are off by"):
        suite.test_prefill(tensors, "4x1x64-window70", "long among short")


def sampler_with(change):
    class Faulty(TorchSampler):
        def sample(self, batch):
            return super().sample(
                replace(batch, tables=replace(batch.tables, **change(batch.tables)))
            )

    return suite_for(sampling.SamplerContract, Faulty)


@pytest.mark.parametrize(
    ("change", "case"),
    [
        (lambda tables: {"temperature": tables.temperature * 1.3}, "none"),
        (lambda tables: {"top_k": tables.top_k + 1}, "top_k"),
        (lambda tables: {"top_p": tables.top_p - 0.1}, "top_p"),
        (lambda tables: {"min_p": tables.min_p * 0}, "min_p"),
        (lambda tables: {"seed": tables.seed * 0}, "none"),
    ],
)
def test_faulty_sampler(tensors, change, case):
    with pytest.raises(AssertionError):
        sampler_with(change).test_filters_apply_after_temperature(tensors, case)


def test_sampler_that_truncates_seeds(tensors):
    suite = sampler_with(lambda tables: {"seed": tables.seed % 2**32})
    with pytest.raises(AssertionError):
        suite.test_every_seed_and_position_draws_afresh(tensors, 2**32, 0)
