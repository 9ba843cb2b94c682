"""The loop that all attention kernels share: an online softmax over a span of paged keys."""

import math
from dataclasses import dataclass, replace

import triton
import triton.language as tl

from graftwork.api import AttentionContext, ConfigurationError
from graftwork_kernels_triton.device import Gpu, power_of_two

MAX_HEAD_DIM = 256
MAX_GROUP = 128


@dataclass(frozen=True)
class Tile:
    rows: int
    """Queries, counted by head. The heads that share a KV head share a tile."""
    keys: int
    warps: int
    stages: int


class Shape:
    """The compile-time facts of one group of layers."""

    def __init__(self, context: AttentionContext, gpu: Gpu) -> None:
        spec = context.spec
        self.group = spec.num_heads // spec.num_kv_heads
        if spec.head_dim > MAX_HEAD_DIM or self.group > MAX_GROUP:
            raise ConfigurationError(
                f"It takes heads up to {MAX_HEAD_DIM} wide, and up to {MAX_GROUP} to a KV head."
            )
        self.width = max(16, power_of_two(spec.head_dim))
        self.scale = spec.scale * math.log2(math.e)
        self.constants = (
            spec.num_kv_heads, self.group, spec.head_dim, self.width, context.layout.page_size,
        )  # fmt: skip
        self._head_bytes = self.width * context.layout.dtype.itemsize
        self._shared_memory = gpu.shared_memory

    def fit(self, tile: Tile) -> Tile:
        """Tiles are sized for 256-byte heads on the largest GPUs."""
        shrink = max(1, self._head_bytes // 256) * (1 if self._shared_memory > 200_000 else 2)
        rows = max(tile.rows // shrink, 16, power_of_two(self.group))
        warps = min(max(tile.warps * rows // tile.rows, min(tile.warps, 4)), 16)
        return replace(tile, rows=rows, keys=max(tile.keys // shrink, 16), warps=warps)


@triton.jit
def start_state(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """The weighted sum of values, the top score and the sum of weights, all in base 2."""
    # A finite top keeps a row that has seen no key yet from turning into NaN.
    top = tl.full((ROWS,), -1e30, tl.float32)
    return tl.zeros((ROWS, WIDTH), tl.float32), top, tl.zeros((ROWS,), tl.float32)


@triton.jit
def locate(
    pages: tl.tensor,
    positions: tl.tensor,
    end: tl.tensor,
    SLOT: tl.constexpr,
    PAGE: tl.constexpr,
) -> tl.tensor:
    """Where in the pool each position's `SLOT` elements start."""
    page = tl.load(pages + positions // PAGE, positions < end, 0)
    return (page * PAGE + positions % PAGE).to(tl.int64) * SLOT


@triton.jit
def attend_span(
    state: tl.tuple,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    last_seen: tl.tensor,
    scale: tl.tensor,
    SLOT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    KEYS: tl.constexpr,
    RAGGED: tl.constexpr,
    WINDOW: tl.constexpr = None,
) -> tl.tuple:
    """Add positions `start` to `end` to the state.

    Unless `RAGGED`, the span is whole blocks that every row sees. Otherwise `last_seen` holds each
    row's own position, or is None if all rows see up to `end`. Both ways round alike.
    """
    sums, top, total = state
    WIDTH: tl.constexpr = queries.shape[1]
    columns = tl.arange(0, WIDTH)[None, :]
    for first in range(start, end, KEYS):
        positions = first + tl.arange(0, KEYS)
        offsets = locate(pages, positions, end, SLOT, PAGE)[:, None] + columns
        if RAGGED or HEAD_DIM != WIDTH:
            present = (positions < end)[:, None] & (columns < HEAD_DIM)
            key_block = tl.load(keys + offsets, present, 0.0)
            value_block = tl.load(values + offsets, present, 0.0)
        else:
            key_block = tl.load(keys + offsets)
            value_block = tl.load(values + offsets)
        scores = tl.dot(queries, key_block.T, input_precision="ieee")
        if RAGGED:
            if last_seen is None:
                seen = positions[None, :] < end
            else:
                seen = positions[None, :] <= last_seen[:, None]
                if WINDOW is not None:
                    seen &= positions[None, :] > last_seen[:, None] - WINDOW
            scores = tl.where(seen, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        weights = tl.exp2(tl.fma(scores, scale, -new_top[:, None]))
        fade = tl.exp2(top - new_top)
        total = tl.fma(total, fade, tl.sum(weights, 1))
        sums = tl.dot(
            weights.to(value_block.dtype), value_block, sums * fade[:, None], input_precision="ieee"
        )
        top = new_top
    return sums, top, total
