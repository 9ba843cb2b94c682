"""The loop that all attention kernels share: an online softmax over a span of paged keys."""

import math
from dataclasses import dataclass, replace

import triton
import triton.language as tl
from torch import Tensor

from graftwork.api import AttentionContext, ConfigurationError, LayerKV
from graftwork_kernels_triton.device import Gpu, power_of_two
from graftwork_kernels_triton.pool import check_pool_type

MAX_HEAD_DIM = 256
MAX_LATENT_DIM = 512


@dataclass(frozen=True)
class Tile:
    rows: int
    """Queries, counted by head. The heads that share a KV head share a tile."""
    keys: int
    warps: int
    stages: int


@dataclass(frozen=True)
class Form:
    """What the kernels are compiled for."""

    groups: int
    group: int
    slices: int
    head_dim: int
    out_dim: int
    width: int
    """`out_dim`, rounded up for a tile; `tail` is the same for the rest of a head."""
    tail: int
    slot: int
    """The elements of one position in the pool."""
    page: int
    squash: float | None
    """With a softcap, scores are scaled by this and pass through tanh before their usual scale."""


class Shape:
    """The compile-time facts of one group of layers.

    A program serves `group` heads that share a KV head. Where more share one than a tile can hold,
    they are cut into slices, so there are `num_groups` groups in all.
    """

    def __init__(self, context: AttentionContext, gpu: Gpu) -> None:
        check_pool_type(context.layout.dtype)
        spec = context.spec
        self.latent = spec.value_dim is not None
        limit = MAX_LATENT_DIM if self.latent else MAX_HEAD_DIM
        if spec.out_dim > limit or spec.head_dim - spec.out_dim > MAX_HEAD_DIM:
            raise ConfigurationError(f"It takes values up to {limit} wide.")
        self.width = max(16, power_of_two(spec.out_dim))
        sharing = spec.num_heads // spec.num_kv_heads
        most = min(sharing, 8192 // self.width, 64)
        self.group = next(size for size in range(most, 0, -1) if sharing % size == 0)
        self.num_groups = spec.num_heads // self.group
        self.scale = (spec.softcap or spec.scale) * math.log2(math.e)
        self.form = Form(
            groups=self.num_groups,
            group=self.group,
            slices=sharing // self.group,
            head_dim=spec.head_dim,
            out_dim=spec.out_dim,
            width=self.width,
            tail=max(16, power_of_two(spec.head_dim - spec.out_dim)),
            slot=spec.num_kv_heads * spec.head_dim,
            page=context.layout.page_size,
            squash=spec.scale / spec.softcap if spec.softcap else None,
        )
        self._head_bytes = self.width * context.dtype.itemsize
        self._shared_memory = gpu.shared_memory

    def fit(self, tile: Tile) -> Tile:
        """Tiles are sized for 256-byte heads on the largest GPUs."""
        shrink = max(1, self._head_bytes // 256) * (1 if self._shared_memory > 200_000 else 2)
        rows = max(tile.rows // shrink, 16, power_of_two(self.group))
        keys = tile.keys // max(shrink // 2 if self.latent else shrink, 1)
        warps = tile.warps if shrink == 1 else min(max(tile.warps * rows // tile.rows, 4), 16)
        return replace(tile, rows=rows, keys=max(keys, 16), warps=warps)

    def pools(self, kv: LayerKV) -> tuple[Tensor, Tensor | None]:
        return kv.keys, None if self.latent else kv.values


@triton.jit
def start_state(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """The weighted sum of values, the top score and the sum of weights, all in base 2."""
    # A finite top keeps a row that has seen no key yet from turning into NaN.
    top = tl.full((ROWS,), -1e30, tl.float32)
    return tl.zeros((ROWS, WIDTH), tl.float32), top, tl.zeros((ROWS,), tl.float32)


@triton.jit
def add_sinks(state: tl.tuple, sinks: tl.tensor, wanted: tl.tensor) -> tl.tuple:
    """To a state that has just started, a sink is one key whose value is zero."""
    sums, top, total = state
    logits = tl.load(sinks, wanted, 0.0).to(tl.float32) * 1.4426950408889634
    return sums, tl.where(wanted, logits, top), tl.where(wanted, 1.0, total)


@triton.jit
def load_queries(starts: tl.tensor, real: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """The elements that match those of a value, and the rest, which only latent heads have."""
    columns = tl.arange(0, FORM.width)[None, :]
    main = tl.load(starts[:, None] + columns, real[:, None] & (columns < FORM.out_dim), 0.0)
    if FORM.out_dim == FORM.head_dim:
        rest = main
    else:
        beyond = FORM.out_dim + tl.arange(0, FORM.tail)[None, :]
        rest = tl.load(starts[:, None] + beyond, real[:, None] & (beyond < FORM.head_dim), 0.0)
    return main, rest


@triton.jit
def store_results(state: tl.tuple, starts: tl.tensor, real: tl.tensor, FORM: tl.constexpr) -> None:
    sums, _, total = state
    columns = tl.arange(0, FORM.width)[None, :]
    wanted = real[:, None] & (columns < FORM.out_dim)
    tl.store(starts[:, None] + columns, sums * (1 / total)[:, None], wanted)


@triton.jit
def locate(
    pages: tl.tensor, positions: tl.tensor, end: tl.tensor, group: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    """Where in the pool the group's KV head starts, at each position."""
    page = tl.load(pages + positions // FORM.page, positions < end, 0)
    slots = (page * FORM.page + positions % FORM.page).to(tl.int64)
    return slots * FORM.slot + group // FORM.slices * FORM.head_dim


@triton.jit
def attend_span(
    state: tl.tuple,
    queries: tl.tuple,
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    group: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    last_seen: tl.tensor,
    scale: tl.tensor,
    FORM: tl.constexpr,
    KEYS: tl.constexpr,
    RAGGED: tl.constexpr,
    WINDOW: tl.constexpr = None,
) -> tl.tuple:
    """Add positions `start` to `end` to the state. Latent attention has None for `values`.

    Unless `RAGGED`, the span is whole blocks that every row sees. Otherwise `last_seen` holds each
    row's own position, or is None if all rows see up to `end`. Both ways round alike.
    """
    sums, top, total = state
    main, rest = queries
    columns = tl.arange(0, FORM.width)[None, :]
    for first in range(start, end, KEYS):
        positions = first + tl.arange(0, KEYS)
        starts = locate(pages, positions, end, group, FORM)[:, None]
        if RAGGED or FORM.out_dim != FORM.width:
            present = (positions < end)[:, None] & (columns < FORM.out_dim)
            key_block = tl.load(keys + (starts + columns), present, 0.0)
            if values is not None:
                value_block = tl.load(values + (starts + columns), present, 0.0)
        else:
            key_block = tl.load(keys + (starts + columns))
            if values is not None:
                value_block = tl.load(values + (starts + columns))
        key_block = key_block.to(main.dtype)  # The pool's type may be narrower.
        if values is None:
            value_block = key_block
        value_block = value_block.to(main.dtype)
        scores = tl.dot(main, key_block.T, input_precision="ieee")
        if FORM.out_dim != FORM.head_dim:
            beyond = FORM.out_dim + tl.arange(0, FORM.tail)[None, :]
            inside = (positions < end)[:, None] & (beyond < FORM.head_dim)
            tail_block = tl.load(keys + (starts + beyond), inside, 0.0).to(main.dtype)
            scores = tl.dot(rest, tail_block.T, scores, input_precision="ieee")
        if FORM.squash is not None:
            scores = tl.fma(tl.sigmoid(scores * (2 * FORM.squash)), 2.0, -1.0)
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
