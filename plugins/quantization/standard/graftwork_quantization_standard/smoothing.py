"""AWQ's `pre_quant_scale`, a factor on a layer's inputs, which is moved into the weights."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from torch import Tensor

from graftwork.api import Matrix, Packed, Recipe, StoredTensor

_SCALE = "pre_quant_scale"
_GATED = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


def smooth(recipe: Recipe, matrix: Matrix, stored: Mapping[str, StoredTensor]) -> Recipe:
    """A down projection's scale goes into the up projection's rows. Any other unpacks its own."""
    layer = matrix.name.removesuffix(".weight")
    parent, _, part = layer.rpartition(".")
    *_, rows, inputs = matrix.shape
    up, down = _linear_pair(parent, stored)
    if part == up:
        recipe = _then(recipe, f"{parent}.{down}.{_SCALE}", rows, _scale_rows)
    if part != down and f"{layer}.{_SCALE}" in stored:
        recipe = replace(_then(recipe, f"{layer}.{_SCALE}", inputs, _scale_columns), packing=None)
    return recipe


def _linear_pair(parent: str, stored: Mapping[str, StoredTensor]) -> tuple[str | None, str | None]:
    """With a gate and no bias, each input of `down` is proportional to one row of `up`."""
    for gate, up, down in _GATED:
        needed = f"{gate}.weight", f"{up}.weight_scale", f"{down}.{_SCALE}"
        has_all = all(f"{parent}.{name}" in stored for name in needed)
        if has_all and f"{parent}.{up}.bias" not in stored:
            return up, down
    return None, None


def _then(
    recipe: Recipe, name: str, size: int, apply: Callable[[Packed, Tensor], Packed | Tensor]
) -> Recipe:
    def convert(*tensors: Tensor) -> Packed | Tensor:
        weight = recipe.convert(*tensors[:-1])
        assert isinstance(weight, Packed)
        return apply(weight, tensors[-1].to(weight.codes.device).float())

    return replace(recipe, stored={**recipe.stored, name: (size,)}, convert=convert)


def _scale_rows(weight: Packed, scale: Tensor) -> Packed:
    return replace(weight, scales=(weight.scales * scale[:, None]).to(weight.scales.dtype))


def _scale_columns(weight: Packed, scale: Tensor) -> Tensor:
    return weight.unpack() * scale
