"""`shrunk @ B` for all of a layer's targets in one launch, added to the layer's result."""

import math
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from graftwork_kernels_triton.device import Gpu, await_inputs, ceil_div, prefetch
from graftwork_kernels_triton.rowwise import activate
from graftwork_lora_torch.slots import Slots
from graftwork_lora_triton.shrink import locate, members
from graftwork_lora_triton.tiles import UNUSED, Tiles

_COLUMNS = 128


@triton.jit
def _prefetch_columns(
    matrix: tl.tensor,
    rank: tl.tensor,
    width: tl.tensor,
    first: tl.tensor,
    COLUMNS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    if rank > 0:
        rows = tl.minimum(tl.arange(0, 16)[:, None], rank - 1)
        lines = tl.minimum(first + tl.arange(0, COLUMNS // 64)[None, :] * 64, width - 1)
        prefetch(matrix + rows * width + lines, CHAINED)


@triton.jit
def _add_product(
    sums: tl.tensor,
    shrunk: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    width: tl.tensor,
    rank: tl.tensor,
) -> tl.tensor:
    """`shrunk` is a column of pointers, and `columns` a row of them into B's first row."""
    lanes = tl.arange(0, 16)
    for row in range(0, rank, 16):
        a = tl.load(shrunk + row + lanes[None, :])
        rows = row + lanes[:, None]
        b = tl.load(columns + rows * width, inside & (rows < rank), 0.0)
        sums = tl.dot(a, b, sums, input_precision="ieee")
    return sums


@triton.jit(do_not_specialize=["first_target", "num_targets"])
def _expand_kernel(
    shrunk: tl.tensor,
    weights: tl.tensor,
    table: tl.tensor,
    tile_tokens: tl.tensor,
    tile_slots: tl.tensor,
    out: tl.tensor,
    first_target: tl.tensor,
    num_targets: tl.tensor,
    stride: tl.tensor,
    WIDTHS: tl.constexpr,
    COUNT: tl.constexpr,
    RANKS: tl.constexpr,
    HEIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    block, tile = tl.program_id(0), tl.program_id(1)
    # Each target starts a new block of columns.
    target, before, width = block * 0, block * 0, block * 0 + WIDTHS[0]
    for index in tl.static_range(1, COUNT):
        is_past = block * COLUMNS >= width
        block -= tl.where(is_past, tl.cdiv(width, COLUMNS), 0)
        before += tl.where(is_past, width, 0)
        target += is_past.to(tl.int32)
        width = tl.where(is_past, WIDTHS[index], width)
    before, width = tl.multiple_of(before, ALIGNMENT), tl.multiple_of(width, ALIGNMENT)
    places, tokens = members(tile_tokens, tile, HEIGHT)
    start, rank = locate(table, tl.load(tile_slots + tile), first_target + target, num_targets, 1)
    _prefetch_columns(weights + start, rank, width, block * COLUMNS, COLUMNS, CHAINED)
    await_inputs(CHAINED)
    if rank == 0:
        return

    columns = block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = columns < width
    cells = out + tl.maximum(tokens, 0).to(tl.int64) * stride + before + columns
    sums = tl.load(cells, inside & (tokens >= 0), 0.0).to(tl.float32)
    own = shrunk + (places * COUNT + target) * RANKS
    sums = _add_product(sums, own, weights + start + columns, inside, width, rank)
    tl.store(cells, sums, inside & (tokens >= 0))


@triton.jit(do_not_specialize=["first_target", "num_targets"])
def _expand_gate_kernel(
    shrunk: tl.tensor,
    weights: tl.tensor,
    table: tl.tensor,
    tile_tokens: tl.tensor,
    tile_slots: tl.tensor,
    projected: tl.tensor,
    out: tl.tensor,
    first_target: tl.tensor,
    num_targets: tl.tensor,
    inner: tl.tensor,
    ACTIVATION: tl.constexpr,
    COUNT: tl.constexpr,
    RANKS: tl.constexpr,
    HEIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNUSED: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    first, tile = tl.program_id(0) * COLUMNS, tl.program_id(1)
    places, tokens = members(tile_tokens, tile, HEIGHT)
    slot = tl.load(tile_slots + tile)
    # With one target, the up columns follow the gate's in the same B.
    width, up_column = inner * (2 // COUNT), inner * (2 - COUNT)
    gate_start, gate_rank = locate(table, slot, first_target, num_targets, 1)
    up_start, up_rank = locate(table, slot, first_target + (COUNT - 1), num_targets, 1)
    _prefetch_columns(weights + gate_start, gate_rank, width, first, COLUMNS, CHAINED)
    _prefetch_columns(weights + up_start, up_rank, width, up_column + first, COLUMNS, CHAINED)
    await_inputs(CHAINED)
    if slot == UNUSED:
        return

    columns = first + tl.arange(0, COLUMNS)[None, :]
    inside, rows = columns < inner, tl.maximum(tokens, 0).to(tl.int64) * inner
    wanted, own = inside & (tokens >= 0), shrunk + places * (COUNT * RANKS)
    gates = tl.load(projected + 2 * rows + columns, wanted, 0.0).to(tl.float32)
    ups = tl.load(projected + 2 * rows + inner + columns, wanted, 0.0).to(tl.float32)
    gates = _add_product(gates, own, weights + gate_start + columns, inside, width, gate_rank)
    ups = _add_product(
        ups, own + (COUNT - 1) * RANKS, weights + up_start + up_column + columns,
        inside, width, up_rank,
    )  # fmt: skip
    tl.store(out + rows + columns, activate(gates, ACTIVATION) * ups, wanted)


def expand(
    gpu: Gpu,
    slots: Slots,
    tiles: Tiles,
    shrunk: Tensor,
    first_target: int,
    widths: Sequence[int],
    out: Tensor,
) -> None:
    num_tiles, height = tiles.tokens.shape
    blocks = sum(ceil_div(width, _COLUMNS) for width in widths)
    _expand_kernel[blocks, num_tiles](
        shrunk, slots.weights, slots.table, *tiles, out, first_target, slots.table.shape[1],
        out.stride(0), tuple(widths), len(widths), shrunk.shape[2], height, _COLUMNS,
        math.gcd(*widths, 16), num_stages=1, **gpu.launch,
    )  # fmt: skip


def expand_and_gate(
    gpu: Gpu,
    slots: Slots,
    tiles: Tiles,
    shrunk: Tensor,
    first_target: int,
    projected: Tensor,
    activation: str,
) -> Tensor:
    """The gate of all tokens, from the contiguous `projected` plus its one or two deltas."""
    (num_tiles, height), inner = tiles.tokens.shape, projected.shape[1] // 2
    out = projected.new_empty(projected.shape[0], inner)
    _expand_gate_kernel[ceil_div(inner, _COLUMNS), num_tiles](
        shrunk, slots.weights, slots.table, *tiles, projected, out, first_target,
        slots.table.shape[1], inner, activation, *shrunk.shape[1:], height, _COLUMNS, UNUSED,
        num_warps=4 if height <= 32 else 8, num_stages=1, **gpu.launch,
    )  # fmt: skip
    return out
