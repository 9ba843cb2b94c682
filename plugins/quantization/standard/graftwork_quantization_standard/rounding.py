"""Packs a plain weight by rounding each value to the nearest code."""

from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor

from graftwork.api import Packed, Packing

Rounded = tuple[Tensor, Tensor, Tensor | None]
Rounder = Callable[[Tensor, Packing], Rounded]
"""From float32 `[rows, groups, group]` to a byte for each code, the scales and the offsets."""

E4M3_MAX = 448.0
_VALUES_AT_ONCE = 1 << 24


def pack(weight: Tensor, packing: Packing, device: torch.device, rounder: Rounder) -> Packed:
    """Only a slice of rows is ever on the device in float32."""
    *stack, rows, inputs = weight.shape
    codes = torch.empty(*stack, rows, inputs * packing.bits // 8, dtype=torch.uint8, device=device)
    scales = codes.new_empty(*stack, rows, inputs // packing.group, dtype=packing.scale_dtype)
    packed = Packed(packing, codes, scales, torch.empty_like(scales) if packing.offsets else None)
    step = max(1, _VALUES_AT_ONCE // inputs)
    for *index, start in product(*map(range, stack), range(0, rows, step)):
        at = (*index, slice(start, start + step))
        groups = weight[at].to(device).float().reshape(-1, inputs // packing.group, packing.group)
        own_codes, scales[at], offsets = rounder(groups, packing)
        codes[at] = own_codes.flatten(1) if packing.bits == 8 else pair_up(own_codes.flatten(1))
        if packed.offsets is not None and offsets is not None:
            packed.offsets[at] = offsets
    return packed


def pair_up(codes: Tensor) -> Tensor:
    """Two four-bit codes to a byte."""
    return codes[..., 0::2] | codes[..., 1::2] << 4


def to_nearest(groups: Tensor, packing: Packing) -> Rounded:
    """Scales each group to fill the codes' range."""
    if packing.offsets:
        return _between_extremes(groups, packing)
    largest = {"e4m3": E4M3_MAX, "int8": 127, "int4": 7}[packing.codes]
    scales = (groups.abs().amax(-1) / largest).to(packing.scale_dtype)
    return encode(divide(groups, scales), packing), scales, None


def _between_extremes(groups: Tensor, packing: Packing) -> Rounded:
    low, high = groups.aminmax(dim=-1)
    half = 2 ** (packing.bits - 1)
    # Each is rounded to its dtype before the next is worked out, which then makes up for that.
    scales = ((high - low) / (2 * half - 1)).to(packing.scale_dtype)
    offsets = (low + half * scales.float()).to(packing.scale_dtype)
    return encode(divide(groups - offsets[..., None], scales), packing), scales, offsets


def divide(groups: Tensor, scales: Tensor) -> Tensor:
    return groups / scales.float().where(scales > 0, 1.0)[..., None]


def encode(values: Tensor, packing: Packing) -> Tensor:
    """The nearest codes, a byte each. Overwrites `values`."""
    if packing.codes == "e4m3":
        return values.clamp_(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8)
    if packing.codes == "int8":
        return values.round_().clamp_(-128, 127).to(torch.int8).view(torch.uint8)
    return values.round_().clamp_(-8, 7).add_(8).to(torch.uint8)
