"""Adds the chosen experts' weighted results to a contiguous `out`.

A choice is an index into the flattened `[tokens, top_k]` ids.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graftwork.api import Experts, Packed
from graftwork_kernels_triton.device import Gpu, await_inputs, ceil_div, power_of_two
from graftwork_kernels_triton.matmul import multiply, tile_rows
from graftwork_kernels_triton.matvec import choose_strip, project
from graftwork_kernels_triton.routing import sort_choices
from graftwork_kernels_triton.rowwise import activate
from graftwork_kernels_triton.tiling import choose_expert_tile, choose_packed_tile
from graftwork_kernels_triton.unpacking import Layout, operands


@triton.jit
def _gate(
    gates: tl.tensor, ups: tl.tensor, alpha: tl.tensor, limit: tl.tensor, ACTIVATION: tl.constexpr
) -> tl.tensor:
    if ACTIVATION == "clamped_silu":
        gates = tl.minimum(gates, limit)
        result = gates * tl.sigmoid(alpha * gates) * (tl.clamp(ups, -limit, limit) + 1)
    else:
        result = activate(gates, ACTIVATION) * ups
    return result


@triton.jit
def _gate_up_matvec_kernel(
    x: tl.tensor,
    ids: tl.tensor,
    weight: tl.tensor,
    layout: Layout,
    bias: tl.tensor,
    inner: tl.tensor,
    stride: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    TOP_K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    strip, choice = tl.program_id(0), tl.program_id(1)
    await_inputs(CHAINED)
    rows = tl.load(ids + choice) * (2 * INNER) + tile_rows(strip, INNER, ROWS, GATED=True)
    own = x + choice // TOP_K * stride
    result = project(own, weight, layout, bias, None, 0.0, rows, HIDDEN, COLUMNS, CHAINED=False)
    gates, ups = result.reshape(ROWS // 2, 2).split()
    targets = strip * (ROWS // 2) + tl.arange(0, ROWS // 2)
    gated = _gate(gates, ups, alpha, limit, ACTIVATION)
    tl.store(inner + choice * INNER + targets, gated, targets < INNER)


@triton.jit
def _down_matvec_kernel(
    inner: tl.tensor,
    ids: tl.tensor,
    shares: tl.tensor,
    weight: tl.tensor,
    layout: Layout,
    bias: tl.tensor,
    out: tl.tensor,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    TOP_K: tl.constexpr,
    SEATS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program takes one output's row from each of a token's experts."""
    target, token, seats = tl.program_id(0), tl.program_id(1), tl.arange(0, SEATS)
    choices = token * TOP_K + tl.minimum(seats, TOP_K - 1)
    await_inputs(CHAINED)
    rows = tl.load(ids + choices) * HIDDEN + target
    if weight.dtype.element_ty.is_floating():
        inputs = inner + choices[:, None] * INNER
    else:
        inputs = inner + choices[None, :] * INNER
    results = project(inputs, weight, layout, bias, None, 0.0, rows, INNER, COLUMNS, CHAINED=False)
    total = tl.sum(tl.where(seats < TOP_K, results * tl.load(shares + choices), 0.0))
    cell = out + token * HIDDEN + target
    tl.store(cell, tl.load(cell).to(tl.float32) + total)


def add_by_token(
    gpu: Gpu, x: Tensor, ids: Tensor, shares: Tensor, experts: Experts, out: Tensor
) -> None:
    """Each choice reads its expert's weights for itself."""
    (tokens, top_k), (_, hidden, width) = ids.shape, experts.down.shape
    inner, strip = x.new_empty(ids.numel(), width), choose_strip(experts.gate_up, gated=True)
    _gate_up_matvec_kernel[ceil_div(2 * width, strip.rows), ids.numel()](
        x, ids, *operands(experts.gate_up, torch.int32), experts.gate_up_bias, inner, x.stride(0),
        float(experts.alpha), float(experts.limit), hidden, width, top_k, experts.activation,
        strip.rows, strip.columns, num_warps=strip.warps, **gpu.launch,
    )  # fmt: skip
    seats = power_of_two(top_k)
    columns, warps = min(power_of_two(width), 8192 // seats), 8
    if isinstance(experts.down, Packed):
        strip = choose_strip(experts.down)
        columns, warps = strip.columns, strip.warps
    _down_matvec_kernel[hidden, tokens](
        inner, ids, shares, *operands(experts.down, torch.int32), experts.down_bias, out,
        hidden, width, top_k, seats, columns, num_warps=warps, **gpu.launch,
    )  # fmt: skip


@triton.jit
def _grouped_kernel(
    x: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    weight: tl.tensor,
    layout: Layout,
    bias: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    EXPERTS: tl.constexpr,
    LANES: tl.constexpr,
    CHOICES_PER_INPUT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    WHOLE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Projects each choice by its expert. A tile's choices are all of one expert."""
    GATED: tl.constexpr = ACTIVATION is not None
    TARGETS: tl.constexpr = ROWS // 2 if GATED else ROWS
    row_tile, tile, experts = tl.program_id(0), tl.program_id(1), tl.arange(0, LANES)
    await_inputs(CHAINED)
    sizes = tl.load(counts + experts, experts < EXPERTS, 0)
    tiles = tl.cdiv(sizes, TOKENS)
    before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(before.to(tl.int32))
    if expert >= EXPERTS:
        return
    places = (tile - tl.sum(tl.where(before, tiles, 0))) * TOKENS + tl.arange(0, TOKENS)[:, None]
    real = places < tl.load(counts + expert)
    choices = tl.load(order + tl.sum(tl.where(before, sizes, 0)) + places, real, 0).to(tl.int64)
    rows = expert * outputs * (ROWS // TARGETS) + tile_rows(row_tile, outputs, ROWS, GATED)
    starts = x + choices // CHOICES_PER_INPUT * stride
    sums = multiply(starts, real, weight, layout, bias, rows, inputs, DEPTH, WHOLE)
    if GATED:
        gates, ups = sums.reshape(TOKENS, TARGETS, 2).split()
        result = _gate(gates, ups, alpha, limit, ACTIVATION)
    else:
        result = sums
    targets = row_tile * TARGETS + tl.arange(0, TARGETS)[None, :]
    tl.store(out + choices * outputs + targets, result, real & (targets < outputs))


@triton.jit
def _combine_kernel(
    results: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < HIDDEN
    await_inputs(CHAINED)
    total = tl.load(out + token * HIDDEN + columns, inside).to(tl.float32)
    for seat in tl.static_range(TOP_K):
        choice = token * TOP_K + seat
        result = tl.load(results + choice * HIDDEN + columns, inside).to(tl.float32)
        total += result * tl.load(shares + choice)
    tl.store(out + token * HIDDEN + columns, total, inside)


def add_by_expert(
    gpu: Gpu,
    x: Tensor,
    ids: Tensor,
    shares: Tensor,
    experts: Experts,
    out: Tensor,
    deterministic: bool,
) -> None:
    """Each expert's weights are read once for a tile of the tokens that chose it."""
    (tokens, top_k), (count, hidden, width) = ids.shape, experts.down.shape
    choices = ids.numel()
    order, counts = sort_choices(gpu, ids, count)
    for weight, bias, outputs, repeats, activation in (
        (experts.gate_up, experts.gate_up_bias, width, top_k, experts.activation),
        (experts.down, experts.down_bias, hidden, 1, None),
    ):
        (_, rows, inputs), projected = weight.shape, x.new_empty(choices, outputs)
        if isinstance(weight, Packed):
            # Some experts get far more than their share.
            tile = choose_packed_tile(gpu, 2 * choices // count, x.itemsize, deterministic)
        else:
            tile = choose_expert_tile(gpu, choices // count, x.itemsize)
        most_tiles = min(choices // tile.tokens + count, choices)
        _grouped_kernel[ceil_div(rows, tile.rows), most_tiles](
            x, order, counts, *operands(weight, torch.uint8), bias, projected,
            x.stride(0), outputs, inputs,
            float(experts.alpha), float(experts.limit), count, power_of_two(count), repeats,
            activation, tile.tokens, tile.rows, tile.depth, inputs % tile.depth == 0,
            num_warps=tile.warps, num_stages=tile.stages, **gpu.launch,
        )  # fmt: skip
        x = projected
    _combine_kernel[tokens, ceil_div(hidden, 1024)](
        x, shares, out, hidden, top_k, 1024, **gpu.launch
    )
