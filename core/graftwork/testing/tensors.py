"""What the suites for device code share: test data, moving it, and judging results."""

from dataclasses import dataclass, field
from typing import ClassVar

import pytest
import torch
from torch import Tensor

from graftwork.api import Capability, KernelContext, Kernels, Platform
from graftwork.testing.base import Contract

TOLERANCES = {torch.float32: 1e-4, torch.float16: 6e-3, torch.bfloat16: 5e-2}
KV_DTYPES = ("float8_e4m3fn", "float8_e5m2")


@dataclass(frozen=True)
class Tensors:
    """Test data is float64 on the host, and holds only values that `dtype` represents exactly."""

    platform: Platform
    dtype: torch.dtype
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    def normal(self, *shape: int, std: float = 1.0, mean: float = 0.0) -> Tensor:
        return (torch.randn(shape, generator=self.generator) * std + mean).to(self.dtype).double()

    def shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self.generator, dtype=torch.int32)

    def send(self, host: Tensor) -> Tensor:
        """To the device, where float64 becomes `dtype` and other types stay as they are."""
        if host.dtype == torch.float64:
            return self.platform.upload(host.float().numpy()).to(self.dtype)
        return self.platform.upload(host.contiguous().numpy())

    def fetch(self, tensor: Tensor) -> Tensor:
        floating = tensor.is_floating_point()
        download = self.platform.download((tensor.float() if floating else tensor).contiguous())
        host = torch.from_numpy(download.wait())
        return host.double() if floating else host

    def assert_close(self, actual: Tensor, expected: Tensor, slack: float = 0.0) -> None:
        """Compare host tensors. Rounding errors grow with a token's typical value."""
        assert actual.shape == expected.shape
        typical = expected.flatten(1).square().mean(dim=1, keepdim=True).sqrt()
        allowed = (TOLERANCES[self.dtype] + slack) * (typical + expected.flatten(1).abs())
        errors = (actual - expected).flatten(1).abs()
        wrong = (~(errors <= allowed)).any(dim=1).nonzero().flatten().tolist()
        assert not wrong, f"Rows {wrong} of {len(expected)} are off by up to {errors.max():.3g}."


class TensorContract(Contract):
    dtype: ClassVar[str] = "float32"
    """The model's type, by its name in torch. Tolerances follow from it."""

    @pytest.fixture
    def tensors(self, platform: Platform) -> Tensors:
        """Moves test data to the device and back. Pass it to the methods that ask for it."""
        return Tensors(platform, getattr(torch, self.dtype))

    def skip_unless_declared(self, capability: Capability) -> None:
        if not self.declares(capability):
            pytest.skip(f"{self.provider} does not declare {capability.name}.")


def usual_kernels(suite: Contract, platform: Platform, dtype: torch.dtype) -> Kernels:
    kernels: Kernels | None = None
    for entry in reversed(suite.engine_setup.candidates("kernels")):
        context = KernelContext(platform=platform, dtype=dtype, fallback=kernels)
        kernels = suite.engine_setup.build(entry, context)
    assert kernels
    return kernels
