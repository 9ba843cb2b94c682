"""Projections of a token or two, whose only real cost is reading the weights.

A program takes a few rows of the weights for one token, and asks for their first columns before its
input exists. So memory stays busy while earlier kernels finish.
"""

from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from graftwork.api import Batch, Packed
from graftwork.layers import AttentionInput, RMSNorm
from graftwork_kernels_triton.device import Gpu, await_inputs, ceil_div, power_of_two
from graftwork_kernels_triton.heads import load_angles, pair_elements, store_heads
from graftwork_kernels_triton.matmul import tile_rows
from graftwork_kernels_triton.rowwise import activate
from graftwork_kernels_triton.unpacking import Layout, dot_rows, operands


@dataclass(frozen=True)
class Strip:
    """The part of the weights that a program holds at once."""

    rows: int
    columns: int
    warps: int


def choose_strip(weight: Tensor | Packed, gated: bool = False) -> Strip:
    if isinstance(weight, Packed):
        return _packed_strip(weight.shape[-1], weight.packing.bits)
    return _plain_strip(weight.shape[-1], gated)


@cache
def _packed_strip(inputs: int, bits: int) -> Strip:
    """A thread takes 16 bytes of every row."""
    per_warp = 32 * 128 // bits
    warps = min(power_of_two(ceil_div(inputs, per_warp)), 4 if bits == 4 else 8)
    if bits == 4 and inputs > warps * per_warp:
        warps = 2  # A long row is unrolled, and larger programs run out of registers.
    return Strip(8, warps * per_warp, warps)


@cache
def _plain_strip(inputs: int, gated: bool) -> Strip:
    """Whole rows where they fit, so that a program has nothing left to fetch once it may start."""
    width = power_of_two(inputs)
    if width <= 1024:
        # A gate has many short rows, and smaller programs let more of them wait at once.
        return Strip(4, min(width, 512), warps=2) if gated else Strip(4, width, warps=4)
    if width == 4096:
        return Strip(2, width, warps=8)
    return Strip(4, 2048, warps=8)


@triton.jit
def _dot_plain_rows(
    x: tl.tensor,
    weight: tl.tensor,
    norm: tl.tensor,
    rows: tl.tensor,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> tl.tuple:
    columns = tl.arange(0, COLUMNS)[None, :]
    starts = weight + rows.to(tl.int64)[:, None] * INPUTS
    squares = tl.zeros((1, COLUMNS), tl.float32)
    sums = tl.zeros((rows.shape[0], COLUMNS), tl.float32)
    for offset in tl.static_range(0, INPUTS, COLUMNS):
        inside = columns < INPUTS - offset
        strip = tl.load(starts + offset + columns, inside, 0.0, eviction_policy="evict_first")
        if norm is not None:
            scale = tl.load(norm + offset + columns, inside, 0.0)
        if offset == 0:
            await_inputs(CHAINED)
        values = tl.load(x + offset + columns, inside, 0.0).to(tl.float32)
        if norm is not None:
            squares += values * values
            values *= scale.to(tl.float32)
        sums += strip.to(tl.float32) * values
    return sums, squares


@triton.jit
def project(
    x: tl.tensor,
    weight: tl.tensor,
    layout: Layout,
    bias: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> tl.tensor:
    """The float32 outputs `rows` for the token at `x`, which is first normalized if asked."""
    if weight.dtype.element_ty.is_floating():  # Triton can't compare a tuple with None.
        sums, squares = _dot_plain_rows(x, weight, norm, rows, INPUTS, COLUMNS, CHAINED)
    else:
        sums, squares = dot_rows(x, weight, layout, norm, rows, INPUTS, COLUMNS, CHAINED)
    result = tl.sum(sums, 1)
    if norm is not None:
        result *= tl.rsqrt(tl.sum(squares, 1) / INPUTS + eps)
    if bias is not None:
        result += tl.load(bias + rows).to(tl.float32)
    return result


@triton.jit(do_not_specialize=["tokens"])
def _matvec_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    layout: Layout,
    bias: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    # Neighbouring programs take the same rows, so that a second token finds them in the cache.
    token, strip = tl.program_id(0) % tokens, tl.program_id(0) // tokens
    TARGETS: tl.constexpr = ROWS if ACTIVATION is None else ROWS // 2
    targets = strip * TARGETS + tl.arange(0, TARGETS)
    rows = tile_rows(strip, outputs, ROWS, GATED=ACTIVATION is not None)
    own = x + token * stride
    result = project(own, weight, layout, bias, norm, eps, rows, INPUTS, COLUMNS, CHAINED)
    if ACTIVATION is not None:
        gates, ups = result.reshape(ROWS // 2, 2).split()
        result = activate(gates, ACTIVATION) * ups
    cells = out + token * outputs + targets
    if ACCUMULATE:
        result += tl.load(cells, targets < outputs).to(tl.float32)
    tl.store(cells, result, targets < outputs)


def matvec(
    gpu: Gpu,
    x: Tensor,
    weight: Tensor | Packed,
    bias: Tensor | None,
    out: Tensor,
    norm: RMSNorm | None,
    activation: str | None,
    accumulate: bool,
) -> Tensor:
    """Project into the contiguous `out`, through a gate if there is an `activation`."""
    tokens, strip = x.shape[0], choose_strip(weight, gated=bool(activation))
    _matvec_kernel[(tokens * ceil_div(weight.shape[0], strip.rows),)](
        x, *operands(weight, torch.int32), bias,
        norm.weight if norm else None, norm.eps if norm else 0.0,
        out, x.stride(0), tokens, out.shape[1], weight.shape[1], activation, accumulate,
        strip.rows, strip.columns, num_warps=strip.warps, **gpu.launch,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens"])
def _qkv_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    layout: Layout,
    bias: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    stride: tl.tensor,
    tokens: tl.tensor,
    INPUTS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program takes both rows of each pair that rotary mixes."""
    PAIRS: tl.constexpr = (HEADS + 2 * KV_HEADS) * HEAD_DIM // 2
    token, strip = tl.program_id(0) % tokens, tl.program_id(0) // tokens
    lanes = strip * ROWS + tl.arange(0, ROWS)
    index = tl.minimum(lanes // 2, PAIRS - 1)
    heads, pairs = index // (HEAD_DIM // 2), index % (HEAD_DIM // 2)
    first, second = pair_elements(pairs, HEAD_DIM, ROTATED)
    elements = tl.where(lanes % 2 == 0, first, second)
    rows = heads * HEAD_DIM + elements
    slot = tl.load(slots + token)
    cos, sin = load_angles(table, tl.load(positions + token), pairs, ROTATED)
    own = x + token * stride
    plain = project(own, weight, layout, bias, norm, eps, rows, INPUTS, COLUMNS, CHAINED)
    a, b = plain.reshape(ROWS // 2, 2).split()
    turned = plain * cos + tl.join(-b, a).reshape(ROWS) * sin
    store_heads(
        tl.where(heads < HEADS + KV_HEADS, turned, plain), heads, elements, lanes < 2 * PAIRS,
        queries, keys, values, token, slot, HEADS, KV_HEADS, HEAD_DIM,
    )  # fmt: skip


def attention_input(gpu: Gpu, block: AttentionInput, hidden: Tensor, batch: Batch) -> Tensor:
    """All of a block that has no per-head norms, in one kernel."""
    spec, kv, table = block.spec, batch.kv[block.layer], block.rotary.table
    slots = batch.slots[block.layer]
    tokens, weight = hidden.shape[0], block.qkv.weight
    strip = choose_strip(weight)
    queries = hidden.new_empty(tokens, spec.num_heads, spec.head_dim)
    _qkv_kernel[(tokens * ceil_div(weight.shape[0], strip.rows),)](
        hidden, *operands(weight, torch.int32), block.qkv.bias, block.norm.weight, block.norm.eps,
        table, batch.positions, slots, queries, kv.keys, kv.values, hidden.stride(0), tokens,
        weight.shape[1], spec.num_heads, spec.num_kv_heads, spec.head_dim, table.shape[1] // 2,
        strip.rows, strip.columns, num_warps=strip.warps, **gpu.launch,
    )  # fmt: skip
    return queries
