"""The suite for quantization formats."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import pytest
import torch
from torch import Tensor

from graftwork.api import (
    Matrix,
    Packed,
    Platform,
    Quantization,
    QuantizationContext,
    Recipe,
    StoredTensor,
)
from graftwork.testing.base import Contract

_MATRIX = Matrix(name="model.layers.0.mlp.experts.0.up_proj.weight", shape=(96, 256))


class QuantizationContract(Contract):
    """For a checkpoint format, also set `settings` and override `store`."""

    kind = "quantization"
    settings: ClassVar[Mapping[str, Any]] = {}
    """The checkpoint's `quantization_config`. Without one, plain weights are packed on load."""
    tolerance: ClassVar[float] = 1e-6
    """How far the result may be from the weight that `store` returns, relative to its norm."""
    matrix: ClassVar[Matrix] = _MATRIX
    """The weight that is tried."""

    def store(self, name: str, weight: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """The tensors that a checkpoint would hold for this weight, and what they stand for."""
        return {name: weight}, weight

    @pytest.fixture
    def weight(self) -> Tensor:
        return torch.randn(self.matrix.shape, generator=torch.Generator().manual_seed(0)) / 16

    def quantization(
        self, platform: Platform, tensors: Mapping[str, Tensor], dtype: torch.dtype = torch.float32
    ) -> Quantization:
        """The provider, for a checkpoint that holds `tensors`."""
        stored = {
            name: StoredTensor(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))
            for name, tensor in (tensors.items() if self.settings else ())
        }
        context = QuantizationContext(
            device=platform.device, dtype=dtype, settings=self.settings, stored=stored
        )
        quantization: Quantization = self.build(context)
        return quantization

    def recipe(
        self, platform: Platform, tensors: Mapping[str, Tensor], dtype: torch.dtype = torch.float32
    ) -> Recipe:
        recipe = self.quantization(platform, tensors, dtype).recipe(self.matrix)
        assert recipe is not None, "the matrix was left plain"
        return recipe

    def test_handles_its_own_method(self) -> None:
        handles = self.entry.provider.handles
        assert handles, "without `handles` it would be chosen for every unknown method"
        assert not handles("no-such-method")
        assert not self.settings or handles(self.settings["quant_method"])

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
    def test_makes_the_weight_in_the_packing_that_it_promised(
        self, platform: Platform, weight: Tensor, dtype: torch.dtype
    ) -> None:
        tensors, expected = self.store(self.matrix.name, weight)
        recipe = self.recipe(platform, tensors, dtype)
        made = _make(recipe, tensors)
        packing, (*rows, inputs) = made.packing, self.matrix.shape
        assert (packing, made.shape) == (recipe.packing, self.matrix.shape)
        assert made.codes.dtype == torch.uint8
        assert inputs % packing.group == 0
        assert made.scales.shape == (*rows, inputs // packing.group)
        assert made.scales.dtype == packing.scale_dtype
        assert (made.offsets is not None) == packing.offsets
        assert made.offsets is None or made.offsets.shape == made.scales.shape
        assert (made.order is not None) == packing.reordered
        allowed = self.tolerance + (0 if dtype == torch.float32 else 2**-7)
        assert (_plain(made) - expected).norm() <= allowed * expected.norm()

    def test_accounts_for_every_tensor(self, platform: Platform, weight: Tensor) -> None:
        tensors, _ = self.store(self.matrix.name, weight)
        quantization = self.quantization(platform, tensors)
        used = {n: tuple(t.shape) for n, t in tensors.items() if not quantization.skips(n)}
        stored = self.recipe(platform, tensors).stored
        assert {name: tuple(shape) for name, shape in stored.items()} == used
        assert not quantization.skips(f"{self.matrix.name}_unheard_of")

    def test_leaves_its_arguments_unchanged(self, platform: Platform, weight: Tensor) -> None:
        tensors, _ = self.store(self.matrix.name, weight)
        tensors = {name: tensor.to(platform.device) for name, tensor in tensors.items()}
        before = {name: _bytes(tensor) for name, tensor in tensors.items()}
        _make(self.recipe(platform, tensors), tensors)
        assert all(torch.equal(_bytes(tensors[name]), old) for name, old in before.items())

    def test_zeros_stay_zeros(self, platform: Platform, weight: Tensor) -> None:
        tensors, _ = self.store(self.matrix.name, torch.zeros_like(weight))
        assert _plain(_make(self.recipe(platform, tensors), tensors)).abs().max() < 1e-6

    def test_leaves_other_matrices_plain(self, platform: Platform, weight: Tensor) -> None:
        tensors, _ = self.store(self.matrix.name, weight)
        head = replace(self.matrix, name="lm_head.weight", role="vocabulary")
        router = replace(self.matrix, name="model.layers.0.mlp.gate.weight", role="plain")
        plain = {head.name: weight, router.name: weight}
        quantization = self.quantization(platform, tensors | plain)
        assert (quantization.recipe(head), quantization.recipe(router)) == (None, None)


def _make(recipe: Recipe, tensors: Mapping[str, Tensor]) -> Packed:
    made = recipe.convert(*(tensors[name] for name in recipe.stored))
    assert isinstance(made, Packed)
    return made


def _plain(made: Packed) -> Tensor:
    weight = made.unpack()
    return (weight if made.order is None else weight[..., made.order.argsort()]).cpu()


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.flatten().view(torch.uint8).to("cpu", copy=True)
