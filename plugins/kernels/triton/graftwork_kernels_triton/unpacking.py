"""Reads `Packed` weights inside kernels, with integer operations that every GPU has.

Converting an integer to a float is slow. But bits that are moved to the right place in a float32
already are one, too small by a known power of two, which is then folded into another factor.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from graftwork.api import Packed
from graftwork_kernels_triton.device import Gpu, await_inputs, ceil_div

# Lifts the products with such tiny floats back into the normal range.
_LIFT = tl.constexpr(80)


class Layout(NamedTuple):
    """What a kernel needs beside the codes. All but the tensors are compile-time constants.

    With plain weights a kernel gets None instead, and never reads it.
    """

    scales: Tensor
    offsets: Tensor
    table: Tensor
    has_offsets: Any
    codes: Any
    bits: Any
    group: Any
    span: Any
    """The longest run, of a power of two, that never crosses from one group to the next."""


def operands(weight: Tensor | Packed, view: torch.dtype) -> tuple[Tensor, Layout | None]:
    """A kernel's two arguments for a weight, with any codes seen as `view`."""
    if isinstance(weight, Tensor):
        return weight.contiguous(), None
    packing = weight.packing
    # A tuple can't hold None, so the scales stand in for what is never read.
    offsets, table = (weight.scales if x is None else x for x in (weight.offsets, weight.values))
    span = math.gcd(packing.group, 512)
    constants = packing.offsets, packing.codes, packing.bits, packing.group, span
    layout = Layout(weight.scales, offsets, table, *map(tl.constexpr, constants))
    return weight.codes.view(view), layout


@triton.jit
def _tiny_float(top: tl.tensor, CODES: tl.constexpr) -> tl.tensor:
    """From an int32 with the code in its top bits: e4m3 over 2**120, or e2m1 over 2**126."""
    bits = (top >> 4) & -0x78100000 if CODES == "e4m3" else (top >> 6) & -0x7E400000
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _dot_word(word: tl.tensor, x: tl.tensor, layout: Layout) -> tl.tensor:
    """Sums the values in `[lanes, rows]` words times their `[lanes, ..., codes]` inputs."""
    BITS: tl.constexpr = layout.bits
    places = tl.arange(0, 32 // BITS)[None, None, :] * BITS
    if layout.codes == "table":
        values = tl.load(layout.table + ((word[:, :, None] >> places) & 15))
        total = tl.sum(values * x, 2)
    elif layout.codes == "e4m3" or layout.codes == "e2m1":
        values = _tiny_float(word[:, :, None] << (-places + (32 - BITS)), layout.codes)
        total = tl.sum(values * (x * 2.0**_LIFT), 2)
    else:
        if BITS == 8:
            word ^= -0x7F7F7F80
        # Masked where it lies, a code is a tiny float. Only the top byte must move.
        low = places % 24
        masked = (word[:, :, None] >> (places - low)) & (
            tl.full(low.shape, 2**BITS - 1, tl.int32) << low
        )
        lift = ((-low + (127 + _LIFT)) << 23).to(tl.float32, bitcast=True)
        total = tl.sum(masked.to(tl.float32, bitcast=True) * (x * lift), 2)
    return total


@triton.jit
def _true_sum(total: tl.tensor, x_sum: tl.tensor, layout: Layout) -> tl.tensor:
    """Undoes the powers of two and the bias of what `_dot_word` gave."""
    if layout.codes == "e4m3":
        total *= 2.0 ** (120 - _LIFT)
    elif layout.codes == "e2m1":
        total *= 2.0 ** (126 - _LIFT)
    elif layout.codes != "table":
        total = total * 2.0 ** (149 - _LIFT) - x_sum * 2 ** (layout.bits - 1)
    return total


@triton.jit
def _load_scales(layout: Layout, cells: tl.tensor, inside: tl.tensor) -> tl.tuple:
    scales = tl.load(layout.scales + cells, inside, 0.0)
    return scales, tl.load(layout.offsets + cells, inside, 0.0) if layout.has_offsets else scales


@triton.jit
def dot_rows(
    x: tl.tensor,
    words: tl.tensor,
    layout: Layout,
    norm: tl.tensor,
    rows: tl.tensor,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> tl.tuple:
    """For one token: partial sums for `rows`, and of its squares. `norm` scales the inputs.

    A lane takes four words of each row, so that it prepares its inputs once for all the rows.
    `x` is one pointer, or `[1, rows]` of them. It must come that way round, since AMD's compiler
    can't transpose pointers.
    """
    PER_WORD: tl.constexpr = 32 // layout.bits
    LANES: tl.constexpr = COLUMNS // (4 * PER_WORD)
    HALVES: tl.constexpr = 2 if layout.span < 4 * PER_WORD else 1
    # Lanes come first, as the compiler spreads the first dimension over the threads.
    lanes, row = tl.arange(0, LANES)[:, None], rows.to(tl.int64)[None, :]
    within = tl.arange(0, PER_WORD)[None, None, :]
    squares = tl.zeros((LANES, 1), tl.float32)
    sums = tl.zeros((LANES, rows.shape[0]), tl.float32)
    for offset in tl.static_range(0, INPUTS, COLUMNS):
        first = offset + lanes * (4 * PER_WORD)
        inside = first < INPUTS
        starts = words + row * (INPUTS // PER_WORD) + (offset // PER_WORD + lanes * 4)
        four = starts[:, :, None] + tl.arange(0, 4)[None, None, :]
        strip = tl.load(four, inside[:, :, None], 0, eviction_policy="evict_first")
        groups = row * (INPUTS // layout.group)
        scales, offsets = _load_scales(layout, groups + first // layout.group, inside)
        if offset == 0:
            await_inputs(CHAINED)
        even, odd = strip.reshape(LANES, rows.shape[0], 2, 2).split()
        by_word = even.split() + odd.split()
        for half in tl.static_range(HALVES):
            if half:
                scales, offsets = _load_scales(
                    layout, groups + (first + 16) // layout.group, inside
                )
            total, x_sum = 0.0, 0.0
            for word in tl.static_range(half * 2, (half + 1) * 4 // HALVES):
                own = first + word * PER_WORD
                values = tl.load((x + own)[:, :, None] + within, inside[:, :, None], 0.0)
                values = values.to(tl.float32)
                if norm is not None:
                    squares += tl.sum(values * values, 2)
                    weights = tl.load((norm + own)[:, :, None] + within, inside[:, :, None], 0.0)
                    values *= weights.to(tl.float32)
                x_sum += tl.sum(values, 2)
                total += _dot_word(by_word[word % 2 * 2 + word // 2], values, layout)
            sums += _true_sum(total, x_sum, layout) * scales.to(tl.float32)
            if layout.has_offsets:
                sums += x_sum * offsets.to(tl.float32)
    return sums.trans(), squares.trans()


@triton.jit
def _values(codes: tl.tensor, layout: Layout) -> tl.tensor:
    """From int32 codes, one in each."""
    if layout.codes == "table":
        values = tl.load(layout.table + codes)
    elif layout.codes == "e4m3":
        values = _tiny_float(codes << 24, layout.codes) * 2.0**120
    elif layout.codes == "e2m1":
        values = _tiny_float(codes << 28, layout.codes) * 2.0**126
    elif layout.codes == "int4":
        values = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + 8)
    else:
        values = (codes ^ 0x4B000080).to(tl.float32, bitcast=True) - (2.0**23 + 128)
    return values


@triton.jit
def _bfloat16_values(codes: tl.tensor, layout: Layout) -> tl.tensor:
    """From int32s that hold two four-bit codes, which are treated together in one register."""
    spread = codes * 0x1001
    if layout.codes == "int4":
        pairs = spread & 0x000F000F
    else:
        pairs = ((spread & 0x00070007) << 6) | ((spread & 0x00080008) << 12)
    bits = tl.interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    values = bits.to(tl.bfloat16, bitcast=True)  # int4 over 2**133, or e2m1 over 2**126
    return (values * 2.0**127 - 0.125) * 64.0 if layout.codes == "int4" else values * 2.0**126


@triton.jit
def load_tile(
    codes: tl.tensor,
    layout: Layout,
    rows: tl.tensor,
    offset: tl.tensor,
    inputs: tl.tensor,
    DEPTH: tl.constexpr,
    WHOLE: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """The weights of `rows`, in `DEPTH` columns from `offset`. Zero past the last."""
    ROWS: tl.constexpr = rows.shape[0]
    PER_BYTE: tl.constexpr = 8 // layout.bits
    SPAN: tl.constexpr = min(layout.span, DEPTH)
    row = rows.to(tl.int64)[:, None]
    columns = tl.arange(0, DEPTH // PER_BYTE)[None, :]
    row_bytes = tl.multiple_of(inputs // PER_BYTE, 16)
    cells = codes + row * row_bytes + (offset // PER_BYTE + columns)
    tile = tl.load(cells, (columns < row_bytes - offset // PER_BYTE) | WHOLE, 0).to(tl.int32)
    if DTYPE.is_bf16() and (layout.codes == "int4" or layout.codes == "e2m1"):
        values = _bfloat16_values(tile, layout)
    elif PER_BYTE == 2:
        values = tl.interleave(_values(tile & 15, layout), _values(tile >> 4, layout))
    else:
        values = _values(tile, layout)
    firsts = offset + tl.arange(0, DEPTH // SPAN)[None, :] * SPAN
    groups = row * (inputs // layout.group) + firsts // layout.group
    scales, offsets = _load_scales(layout, groups, (firsts < inputs) | WHOLE)
    values = values.reshape(ROWS, DEPTH // SPAN, SPAN) * scales.to(values.dtype)[:, :, None]
    if layout.has_offsets:
        values += offsets.to(values.dtype)[:, :, None]
    return values.reshape(ROWS, DEPTH).to(DTYPE)


@triton.jit
def _unpack_kernel(
    codes: tl.tensor,
    layout: Layout,
    out: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    rows = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), outputs - 1)
    offset = tl.program_id(1) * DEPTH
    tile = load_tile(codes, layout, rows, offset, inputs, DEPTH, False, out.dtype.element_ty)
    columns = offset + tl.arange(0, DEPTH)[None, :]
    await_inputs(CHAINED)
    tl.store(out + rows.to(tl.int64)[:, None] * inputs + columns, tile, columns < inputs)


def unpack(gpu: Gpu, weight: Packed, dtype: torch.dtype) -> Tensor:
    (outputs, inputs), rows, depth = weight.shape, 8, 512
    out = weight.codes.new_empty(outputs, inputs, dtype=dtype)
    _unpack_kernel[ceil_div(outputs, rows), ceil_div(inputs, depth)](
        *operands(weight, torch.uint8), out, outputs, inputs, rows, depth, **gpu.launch
    )
    return out
