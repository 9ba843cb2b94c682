"""`x @ A.T` for all of a layer's targets in one launch, as `[tiles * height, targets, ranks]`.

The result is narrow, so each sum is split among programs. The last of them to finish adds the
parts up, in a fixed order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graftwork_kernels_triton.device import Gpu, await_inputs, ceil_div, prefetch
from graftwork_lora_torch.slots import Slots
from graftwork_lora_triton.tiles import Tiles

_MOST_SPLITS = 16


@triton.jit
def members(tile_tokens: tl.tensor, tile: tl.tensor, HEIGHT: tl.constexpr) -> tl.tuple:
    """A tile's places among all tiles', and the tokens there, as columns."""
    places = tile * HEIGHT + tl.arange(0, HEIGHT)
    return places[:, None], tl.load(tile_tokens + places)[:, None]


@triton.jit
def locate(
    table: tl.tensor, slot: tl.tensor, target: tl.tensor, num_targets: tl.tensor, HALF: tl.constexpr
) -> tl.tuple:
    """Where a target's A or B starts in a slot, and its rank."""
    entry = table + (tl.maximum(slot, 0) * num_targets + target) * 3
    rank = tl.where(slot >= 0, tl.load(entry + 2), 0).to(tl.int32)
    return tl.multiple_of(tl.load(entry + HALF), 64), rank


@triton.jit(do_not_specialize=["first_target", "num_targets"])
def _shrink_kernel(
    x: tl.tensor,
    weights: tl.tensor,
    table: tl.tensor,
    tile_tokens: tl.tensor,
    tile_slots: tl.tensor,
    parts: tl.tensor,
    arrivals: tl.tensor,
    shrunk: tl.tensor,
    first_target: tl.tensor,
    num_targets: tl.tensor,
    stride: tl.tensor,
    inputs: tl.tensor,
    share: tl.tensor,
    WIDTH: tl.constexpr,
    RANKS: tl.constexpr,
    BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,
    DEPTH: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    # Programs that read the same inputs are neighbours.
    column, split, tile = tl.program_id(0) * BLOCK, tl.program_id(1), tl.program_id(2)
    places, tokens = members(tile_tokens, tile, HEIGHT)
    start, rank = locate(
        table, tl.load(tile_slots + tile), first_target + column // RANKS, num_targets, 0
    )
    rows = column % RANKS + tl.arange(0, BLOCK)[None, :]
    has_work, first = column % RANKS < rank, tl.multiple_of(split * share, DEPTH)
    end = tl.minimum(first + share, inputs)
    if has_work:
        lines = tl.minimum(first + tl.arange(0, 16)[:, None] * 64, end - 1)
        prefetch(weights + start + tl.minimum(rows, rank - 1) * inputs + lines, CHAINED)
    await_inputs(CHAINED)
    if not has_work:
        return

    depth = tl.arange(0, DEPTH)
    left = x + tl.maximum(tokens, 0).to(tl.int64) * stride + depth[None, :]
    right = weights + start + rows * inputs + depth[:, None]
    sums = tl.zeros((HEIGHT, BLOCK), tl.float32)
    for offset in range(first, end, DEPTH):
        inside = offset + depth < inputs
        a = tl.load(left + offset, (tokens >= 0) & inside[None, :], 0.0)
        b = tl.load(right + offset, (rows < rank) & inside[:, None], 0.0)
        sums = tl.dot(a, b, sums, input_precision="ieee")

    cells = places * WIDTH + column + tl.arange(0, BLOCK)[None, :]
    if parts is not None:
        splits, size = tl.num_programs(1), tl.num_programs(2) * (HEIGHT * WIDTH)
        tl.store(parts + split * size + cells, sums)
        tl.debug_barrier()
        counter = arrivals + tile * tl.num_programs(0) + tl.program_id(0)
        if tl.atomic_add(counter, 1, sem="acq_rel") != splits - 1:
            return
        tl.store(counter, 0)
        sums = tl.zeros((HEIGHT, BLOCK), tl.float32)
        # Unrolled, so that the loads overlap; masked, so that no batch size needs a new compile.
        for part in tl.static_range(MOST_SPLITS):
            sums += tl.load(parts + part * size + cells, part < splits, 0.0, cache_modifier=".cg")
    tl.store(shrunk + cells, sums)


@triton.jit(do_not_specialize=["target", "num_targets"])
def _look_up_kernel(
    ids: tl.tensor,
    weights: tl.tensor,
    table: tl.tensor,
    tile_tokens: tl.tensor,
    tile_slots: tl.tensor,
    shrunk: tl.tensor,
    target: tl.tensor,
    num_targets: tl.tensor,
    vocabulary: tl.tensor,
    RANKS: tl.constexpr,
    BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    rows, tile = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :], tl.program_id(1)
    places, tokens = members(tile_tokens, tile, HEIGHT)
    start, rank = locate(table, tl.load(tile_slots + tile), target, num_targets, 0)
    await_inputs(CHAINED)
    cells = weights + start + rows * vocabulary + tl.load(ids + tokens, tokens >= 0, 0)
    tl.store(shrunk + places * RANKS + rows, tl.load(cells, (tokens >= 0) & (rows < rank), 0.0))


class Shrinker:
    def __init__(self, gpu: Gpu, slots: Slots) -> None:
        self._gpu = gpu
        self._slots = slots
        self._block = 16 if slots.max_rank <= 16 else 32
        self._ranks = ceil_div(slots.max_rank, self._block) * self._block
        self._wanted_programs = 3 * gpu.processors
        counters = self._wanted_programs * self._ranks // self._block
        self._arrivals = slots.table.new_zeros(counters, dtype=torch.int32)

    def project(self, tiles: Tiles, x: Tensor, first_target: int, count: int) -> Tensor:
        slots, (num_tiles, height), inputs = self._slots, tiles.tokens.shape, x.shape[1]
        width, depth = count * self._ranks, (512 if height <= 32 else 256) // x.itemsize
        # Most adapters fill only the first block of ranks.
        splits = max(min(self._wanted_programs // (num_tiles * count), _MOST_SPLITS), 1)
        share = ceil_div(inputs, splits * depth) * depth
        splits = ceil_div(inputs, share)
        shrunk = x.new_empty(num_tiles * height, count, self._ranks)
        parts = x.new_empty(splits, *shrunk.shape, dtype=torch.float32) if splits > 1 else None
        stage_bytes = (height + self._block) * depth * x.itemsize
        _shrink_kernel[width // self._block, splits, num_tiles](
            x, slots.weights, slots.table, *tiles, parts, self._arrivals, shrunk,
            first_target, slots.table.shape[1], x.stride(0), inputs, share,
            width, self._ranks, self._block, height, depth, _MOST_SPLITS,
            num_stages=min(3, self._gpu.shared_memory // stage_bytes), **self._gpu.launch,
        )  # fmt: skip
        return shrunk

    def look_up(self, tiles: Tiles, ids: Tensor, target: int, vocabulary: int) -> Tensor:
        slots, (num_tiles, height) = self._slots, tiles.tokens.shape
        shrunk = slots.weights.new_empty(num_tiles * height, 1, self._ranks)
        _look_up_kernel[self._ranks // self._block, num_tiles](
            ids, slots.weights, slots.table, *tiles, shrunk, target, slots.table.shape[1],
            vocabulary, self._ranks, self._block, height, **self._gpu.launch,
        )  # fmt: skip
        return shrunk
