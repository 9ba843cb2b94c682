"""Packs a plain weight by rounding each value to the nearest code."""

from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor

from graftwork.api import Packed, Packing
from graftwork_quantization_standard.bits import pair_up
from graftwork_quantization_standard.schemes import NVFP4, WHOLE, Scheme

_Rounded = tuple[Tensor, Tensor, Tensor | None]
_Rounder = Callable[[Tensor, Packing], _Rounded]
"""From float32 `[rows, groups, group]` to a byte for each code, the scales and the offsets."""

_LARGEST = {"e4m3": 448.0, "e2m1": 6.0, "int8": 127.0, "int4": 7.0}
_SMALLEST_E4M3 = 2.0**-9
_VALUES_AT_ONCE = 1 << 24


def pack(weight: Tensor, scheme: Scheme, packing: Packing, device: torch.device) -> Packed:
    """Only a slice of rows is ever on the device in float32."""
    *stack, rows, inputs = weight.shape
    codes = torch.empty(*stack, rows, inputs * packing.bits // 8, dtype=torch.uint8, device=device)
    scales = codes.new_empty(*stack, rows, inputs // packing.group, dtype=packing.scale_dtype)
    packed = Packed(packing, codes, scales, torch.empty_like(scales) if packing.offsets else None)
    step = max(1, _VALUES_AT_ONCE // inputs)
    for index in product(*map(range, stack)):
        matrix = weight[index]
        round_rows = _rounder(matrix, scheme)
        for start in range(0, rows, step):
            plain, place = matrix[start : start + step], packed[index][start : start + step]
            groups = plain.to(device).float().reshape(len(plain), -1, packing.group)
            own, place.scales[:], offsets = round_rows(groups, packing)
            place.codes[:] = own.flatten(1) if packing.bits == 8 else pair_up(own.flatten(1))
            if place.offsets is not None and offsets is not None:
                place.offsets[:] = offsets
    return packed


def _rounder(matrix: Tensor, scheme: Scheme) -> _Rounder:
    if scheme == NVFP4:
        return _with_e4m3_scales(matrix)
    is_one_block = scheme.kind == "float" and scheme.height == WHOLE and scheme.symmetric
    return _with_one_scale(matrix) if is_one_block else _to_nearest


def _to_nearest(groups: Tensor, packing: Packing) -> _Rounded:
    """Scales each group to fill the codes' range. MXFP4 does so by a power of two."""
    if packing.offsets:
        return _between_extremes(groups, packing)
    scales = groups.abs().amax(-1) / _LARGEST[packing.codes]
    if packing.codes == "e2m1":
        scales = scales.log2_().ceil_().exp2_()
    scales = scales.to(packing.scale_dtype)
    return _encode(groups, scales, packing), scales, None


def _with_one_scale(matrix: Tensor) -> _Rounder:
    scale = _magnitude(matrix) / _LARGEST["e4m3"]

    def round_rows(groups: Tensor, packing: Packing) -> _Rounded:
        scales = scale.to(groups.device).expand(groups.shape[:-1])
        return _encode(groups, scales, packing), scales, None

    return round_rows


def _with_e4m3_scales(matrix: Tensor) -> _Rounder:
    """As in NVFP4, each scale is an e4m3 number times one factor."""
    factor = _magnitude(matrix) / (_LARGEST["e2m1"] * _LARGEST["e4m3"])

    def round_rows(groups: Tensor, packing: Packing) -> _Rounded:
        shared = factor.where(factor > 0, 1.0).to(groups.device)
        exact = groups.abs().amax(-1) / (_LARGEST["e2m1"] * shared)
        rounded = exact.clamp_(_SMALLEST_E4M3, _LARGEST["e4m3"]).to(torch.float8_e4m3fn)
        scales = rounded.float() * shared
        return _encode(groups, scales, packing), scales, None

    return round_rows


def _magnitude(matrix: Tensor) -> Tensor:
    return torch.maximum(matrix.amax(), -matrix.amin()).float()


def _between_extremes(groups: Tensor, packing: Packing) -> _Rounded:
    low, high = groups.aminmax(dim=-1)
    half = 2 ** (packing.bits - 1)
    # Each is rounded to its dtype before the next is worked out, which then makes up for that.
    scales = ((high - low) / (2 * half - 1)).to(packing.scale_dtype)
    offsets = (low + half * scales.float()).to(packing.scale_dtype)
    return _encode(groups - offsets[..., None], scales, packing), scales, offsets


def _encode(groups: Tensor, scales: Tensor, packing: Packing) -> Tensor:
    """The nearest codes, a byte each. Ties go to the even one."""
    values, top = groups / scales.float().where(scales > 0, 1.0)[..., None], _LARGEST[packing.codes]
    if packing.codes == "e4m3":
        return values.clamp_(-top, top).to(torch.float8_e4m3fn).view(torch.uint8)
    if packing.codes == "e2m1":
        # Its steps are a half up to 2, one up to 4, and then two.
        size = values.abs()
        steps = torch.minimum(size * 2, size + 2).minimum(size / 2 + 4).round_().clamp_(max=7)
        return steps.add_(values < 0, alpha=8).to(torch.uint8)
    codes = values.round_().clamp_(-top - 1, top).to(torch.int8).view(torch.uint8)
    return codes if packing.bits == 8 else codes + 8
