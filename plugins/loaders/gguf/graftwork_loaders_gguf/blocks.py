"""Takes the blocks of each quantized type apart.

A function here gets uint8 `[blocks, bytes]`. It gives each weight's code as `Packing` defines it,
one to a byte, and each group's float32 scale and perhaps offset.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Parts = tuple[Tensor, ...]
_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class Layout(NamedTuple):
    take_apart: Callable[[Tensor], Parts]
    codes: Literal["int8", "int4", "e2m1", "table"]
    group: int
    offsets: bool = False
    table: tuple[float, ...] = ()


def _cut(blocks: Tensor, *sizes: int) -> Parts:
    return blocks.split_with_sizes(sizes, dim=1)


def _half(data: Tensor) -> Tensor:
    return data.contiguous().view(torch.float16).float()


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Of each `run` of bytes, the lowest `bits` of every byte, then the next lowest, and so on."""
    runs = data.reshape(len(data), -1, run)
    fields = torch.stack([runs >> shift for shift in range(0, 8, bits)], dim=2)
    return fields.flatten(1) & ((1 << bits) - 1)


def _signed(codes: Tensor, zero: int) -> Tensor:
    return codes.view(torch.int8) - zero


def _six_bit_pairs(data: Tensor) -> tuple[Tensor, Tensor]:
    """Eight scales and eight minimums from twelve bytes."""
    scales, minimums, rest = _cut(data, 4, 4, 4)
    return (
        torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], dim=1),
        torch.cat([minimums & 63, rest >> 4 | minimums >> 6 << 4], dim=1),
    )


def _q4_0(blocks: Tensor) -> Parts:
    scale, codes = _cut(blocks, 2, 16)
    return _fields(codes, 4, 16), _half(scale)


def _q4_1(blocks: Tensor) -> Parts:
    scale, lowest, codes = _cut(blocks, 2, 2, 16)
    return _fields(codes, 4, 16), _half(scale), _half(lowest) + 8 * _half(scale)


def _q5_0(blocks: Tensor) -> Parts:
    scale, high, low = _cut(blocks, 2, 4, 16)
    return _signed(_fields(low, 4, 16) | _fields(high, 1, 1) << 4, 16), _half(scale)


def _q5_1(blocks: Tensor) -> Parts:
    scale, lowest, high, low = _cut(blocks, 2, 2, 4, 16)
    codes = _signed(_fields(low, 4, 16) | _fields(high, 1, 1) << 4, 16)
    return codes, _half(scale), _half(lowest) + 16 * _half(scale)


def _q8_0(blocks: Tensor) -> Parts:
    scale, codes = _cut(blocks, 2, 32)
    return codes, _half(scale)


def _q2_k(blocks: Tensor) -> Parts:
    pairs, codes, scale, minimum = _cut(blocks, 16, 64, 2, 2)
    return _fields(codes, 2, 32) + 8, _half(scale) * (pairs & 15), -_half(minimum) * (pairs >> 4)


def _q3_k(blocks: Tensor) -> Parts:
    high, low, low_scales, high_scales, scale = _cut(blocks, 32, 64, 8, 4, 2)
    scales = _signed(_fields(low_scales, 4, 8) | _fields(high_scales, 2, 4) << 4, 32)
    return (_fields(low, 2, 32) | _fields(high, 1, 32) << 2) + 4, _half(scale) * scales


def _q4_k(blocks: Tensor) -> Parts:
    scale, minimum, pairs, codes = _cut(blocks, 2, 2, 12, 128)
    scales, minimums = _six_bit_pairs(pairs)
    scales = _half(scale) * scales
    return _fields(codes, 4, 32), scales, 8 * scales - _half(minimum) * minimums


def _q5_k(blocks: Tensor) -> Parts:
    scale, minimum, pairs, high, low = _cut(blocks, 2, 2, 12, 32, 128)
    scales, minimums = _six_bit_pairs(pairs)
    scales = _half(scale) * scales
    codes = _signed(_fields(low, 4, 32) | _fields(high, 1, 32) << 4, 16)
    return codes, scales, 16 * scales - _half(minimum) * minimums


def _q6_k(blocks: Tensor) -> Parts:
    low, high, scales, scale = _cut(blocks, 128, 64, 16, 2)
    codes = _signed(_fields(low, 4, 64) | _fields(high, 2, 32) << 4, 32)
    return codes, _half(scale) * scales.view(torch.int8)


def _iq4_xs(blocks: Tensor) -> Parts:
    scale, high_scales, low_scales, codes = _cut(blocks, 2, 2, 4, 128)
    scales = _signed(_fields(low_scales, 4, 1) | _fields(high_scales, 2, 1) << 4, 32)
    return _fields(codes, 4, 16), _half(scale) * scales


def _mxfp4(blocks: Tensor) -> Parts:
    exponent, codes = _cut(blocks, 1, 16)
    return _fields(codes, 4, 16), torch.exp2(exponent.float() - 127)


LAYOUTS = {
    "Q4_0": Layout(_q4_0, "int4", 32),
    "Q4_1": Layout(_q4_1, "int4", 32, offsets=True),
    "Q5_0": Layout(_q5_0, "int8", 32),
    "Q5_1": Layout(_q5_1, "int8", 32, offsets=True),
    "Q8_0": Layout(_q8_0, "int8", 32),
    "Q2_K": Layout(_q2_k, "int4", 16, offsets=True),
    "Q3_K": Layout(_q3_k, "int4", 16),
    "Q4_K": Layout(_q4_k, "int4", 32, offsets=True),
    "Q5_K": Layout(_q5_k, "int8", 32, offsets=True),
    "Q6_K": Layout(_q6_k, "int8", 16),
    "IQ4_NL": Layout(_q4_0, "table", 32, table=tuple(map(float, _NONLINEAR))),
    "IQ4_XS": Layout(_iq4_xs, "table", 32, table=tuple(map(float, _NONLINEAR))),
    "MXFP4": Layout(_mxfp4, "e2m1", 32),
}
