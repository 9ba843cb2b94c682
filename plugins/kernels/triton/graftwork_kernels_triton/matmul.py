"""Projections on the matrix units, with the bias, gate or residual applied to each finished tile.

One program sums an output over all its inputs, in order. So a token's result is the same in any
batch, which deterministic mode relies on.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from graftwork.api import Packed
from graftwork_kernels_triton.device import Gpu, await_inputs, ceil_div, prefetch
from graftwork_kernels_triton.rowwise import activate
from graftwork_kernels_triton.unpacking import Layout, load_tile, operands


@dataclass(frozen=True)
class Tile:
    tokens: int
    rows: int
    """Of the weights."""
    depth: int
    warps: int
    stages: int
    ahead: int = 0
    """How many columns of plain weights are fetched before the inputs exist."""


@triton.jit
def tile_rows(
    index: tl.tensor, outputs: tl.tensor, ROWS: tl.constexpr, GATED: tl.constexpr
) -> tl.tensor:
    """The rows of the weights in a tile. With a gate, each gate row is followed by its up row."""
    lanes = index * ROWS + tl.arange(0, ROWS)
    if GATED:
        rows = tl.minimum(lanes // 2, outputs - 1) + lanes % 2 * outputs
    else:
        rows = tl.minimum(lanes, outputs - 1)
    return rows


@triton.jit
def _multiply_alike(
    starts: tl.tensor,
    real: tl.tensor,
    weight: tl.tensor,
    layout: Layout,
    rows: tl.tensor,
    inputs: tl.tensor,
    DEPTH: tl.constexpr,
    WHOLE: tl.constexpr,
    GROUPED: tl.constexpr,
) -> tl.tensor:
    """The matrix units take both as they are: plain weights, or 8-bit codes and rounded inputs."""
    SUMS: tl.constexpr = tl.int32 if weight.dtype.element_ty.is_int() else tl.float32
    columns = tl.arange(0, DEPTH)
    left = starts + columns[None, :]
    right = (weight + rows.to(tl.int64) * inputs)[None, :] + columns[:, None]
    sums = tl.zeros((starts.shape[0], rows.shape[0]), tl.float32 if GROUPED else SUMS)
    for offset in range(0, inputs, DEPTH):
        if WHOLE:
            a = tl.load(left, real, 0.0)
            b = tl.load(right)
        else:
            inside = columns < inputs - offset
            a = tl.load(left, real & inside[None, :], 0.0)
            b = tl.load(right, inside[:, None], 0.0)
        if GROUPED:
            scales = tl.load(
                layout.scales + rows * (inputs // layout.group) + offset // layout.group
            )
            sums += tl.dot(a, b, out_dtype=SUMS).to(tl.float32) * scales.to(tl.float32)[None, :]
        else:
            sums = tl.dot(a, b, sums, input_precision="ieee", out_dtype=SUMS)
        left += DEPTH
        right += DEPTH
    result = sums.to(tl.float32)
    if weight.dtype.element_ty.primitive_bitwidth == 8 and not GROUPED:
        result *= tl.load(layout.scales + rows).to(tl.float32)[None, :]
    return result


@triton.jit
def multiply_unpacking(
    starts: tl.tensor,
    real: tl.tensor,
    codes: tl.tensor,
    layout: Layout,
    rows: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    inputs: tl.tensor,
    DEPTH: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    """Sums over the inputs from `first` to `end`.

    The weights go on the left, the only side that Hopper's matrix units read from registers.
    """
    columns = tl.arange(0, DEPTH)[None, :]
    sums = tl.zeros((rows.shape[0], starts.shape[0]), tl.float32)
    for offset in range(first, end, DEPTH):
        inside = real if WHOLE else real & (columns < inputs - offset)
        x = tl.load(starts + offset + columns, inside, 0.0)
        tile = load_tile(codes, layout, rows, offset, inputs, DEPTH, WHOLE, x.dtype)
        sums = tl.dot(tile, x.trans(), sums, input_precision="ieee")
    return sums.trans()


@triton.jit
def multiply(
    starts: tl.tensor,
    real: tl.tensor,
    weight: tl.tensor,
    layout: Layout,
    bias: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    DEPTH: tl.constexpr,
    WHOLE: tl.constexpr,
    input_scales: tl.tensor = None,
    GROUPED: tl.constexpr = False,
) -> tl.tensor:
    """The float32 outputs `rows` for the tokens at `starts`, a column of pointers."""
    if weight.dtype.element_ty.is_uint8():
        sums = multiply_unpacking(
            starts, real, weight, layout, rows, 0, inputs, inputs, DEPTH, WHOLE
        )
    else:
        sums = _multiply_alike(starts, real, weight, layout, rows, inputs, DEPTH, WHOLE, GROUPED)
    if input_scales is not None:
        sums *= tl.load(input_scales, real, 0.0)
    if bias is not None:
        sums += tl.load(bias + rows).to(tl.float32)[None, :]
    return sums


@triton.jit(do_not_specialize=["tokens"])
def _matmul_kernel(
    x: tl.tensor,
    input_scales: tl.tensor,
    weight: tl.tensor,
    layout: Layout,
    bias: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    ACTIVATION: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    WHOLE: tl.constexpr,
    GROUPED: tl.constexpr,
    AHEAD: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    TARGETS: tl.constexpr = ROWS if ACTIVATION is None else ROWS // 2
    # Programs that run together cover a band of token tiles, and so share their reads.
    BAND: tl.constexpr = 16
    in_band = BAND * tl.cdiv(outputs, TARGETS)
    band, index = tl.program_id(0) // in_band, tl.program_id(0) % in_band
    height = tl.minimum(tl.cdiv(tokens, TOKENS) - band * BAND, BAND)
    token_tile, row_tile = band * BAND + index % height, index // height

    rows = tile_rows(row_tile, outputs, ROWS, GATED=ACTIVATION is not None)
    members = token_tile * TOKENS + tl.arange(0, TOKENS)[:, None]
    if AHEAD:
        lines = tl.minimum(tl.arange(0, AHEAD // 64) * 64, inputs - 1)
        prefetch(weight + rows.to(tl.int64)[:, None] * inputs + lines[None, :], CHAINED)
    await_inputs(CHAINED)
    left = x + members.to(tl.int64) * stride
    if input_scales is not None:
        input_scales += members
    sums = multiply(
        left, members < tokens, weight, layout, bias, rows, inputs, DEPTH, WHOLE,
        input_scales, GROUPED,
    )  # fmt: skip
    if ACTIVATION is not None:
        gates, ups = sums.reshape(TOKENS, TARGETS, 2).split()
        result = activate(gates, ACTIVATION) * ups
    else:
        result = sums
    targets = row_tile * TARGETS + tl.arange(0, TARGETS)[None, :]
    cells = out + members.to(tl.int64) * outputs + targets
    wanted = (members < tokens) & (targets < outputs)
    if ACCUMULATE:
        result = result.to(out.dtype.element_ty) + tl.load(cells, wanted)
    tl.store(cells, result, wanted)


def matmul(
    gpu: Gpu,
    tile: Tile,
    x: Tensor,
    weight: Tensor | Packed,
    bias: Tensor | None,
    out: Tensor,
    activation: str | None,
    accumulate: bool,
    input_scales: Tensor | None = None,
) -> Tensor:
    """Project into the contiguous `out`, through a gate if there is an `activation`.

    With `input_scales`, `x` has been rounded to the type of the weight's codes.
    """
    tokens, (rows, inputs) = x.shape[0], weight.shape
    codes, layout = operands(weight, torch.uint8 if input_scales is None else x.dtype)
    grouped = layout is not None and layout.scales.shape[1] > 1
    _matmul_kernel[(ceil_div(tokens, tile.tokens) * ceil_div(rows, tile.rows),)](
        x, input_scales, codes, layout, bias, out, x.stride(0), tokens, out.shape[1], inputs,
        activation, accumulate, tile.tokens, tile.rows, tile.depth, inputs % tile.depth == 0,
        grouped, tile.ahead, num_warps=tile.warps, num_stages=tile.stages, **gpu.launch,
    )  # fmt: skip
    return out
