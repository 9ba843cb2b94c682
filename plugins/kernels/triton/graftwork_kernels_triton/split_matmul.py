"""Projections of a few tokens by packed weights, with each sum split among several programs.

Unpacking takes many instructions, and one program for each tile would leave most of the GPU idle.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graftwork.api import Packed
from graftwork_kernels_triton.device import Gpu, await_inputs, ceil_div
from graftwork_kernels_triton.matmul import Tile, multiply_unpacking
from graftwork_kernels_triton.rowwise import activate
from graftwork_kernels_triton.unpacking import Layout, operands


@triton.jit(do_not_specialize=["tokens"])
def _partial_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    layout: Layout,
    partials: tl.tensor,
    stride: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    share: tl.tensor,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    WHOLE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    split, targets = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    members = tl.program_id(2) * TOKENS + tl.arange(0, TOKENS)[:, None]
    first, real = tl.multiple_of(split * share, DEPTH), members < tokens
    await_inputs(CHAINED)
    sums = multiply_unpacking(
        x + members * stride, real, codes, layout, tl.minimum(targets, outputs - 1),
        first, tl.minimum(first + share, inputs), inputs, DEPTH, WHOLE,
    )  # fmt: skip
    cells = partials + (split * tokens + members) * outputs + targets[None, :]
    tl.store(cells, sums, real & (targets < outputs)[None, :])


@triton.jit
def _total(cells: tl.tensor, step: tl.tensor, inside: tl.tensor, SPLITS: tl.constexpr) -> tl.tensor:
    total = tl.load(cells, inside)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(cells + step * split, inside)
    return total


@triton.jit(do_not_specialize=["tokens"])
def _finish_kernel(
    partials: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    ACTIVATION: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    token, targets = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, rows = targets < outputs, outputs if ACTIVATION is None else 2 * outputs
    cells = partials + token * rows + targets
    await_inputs(CHAINED)
    result = _total(cells, tokens * rows, inside, SPLITS)
    if bias is not None:
        result += tl.load(bias + targets, inside).to(tl.float32)
    if ACTIVATION is not None:
        ups = _total(cells + outputs, tokens * rows, inside, SPLITS)
        if bias is not None:
            ups += tl.load(bias + outputs + targets, inside).to(tl.float32)
        result = activate(result, ACTIVATION) * ups
    if ACCUMULATE:
        result += tl.load(out + token * outputs + targets, inside).to(tl.float32)
    tl.store(out + token * outputs + targets, result, inside)


def split_matmul(
    gpu: Gpu,
    tile: Tile,
    splits: int,
    x: Tensor,
    weight: Packed,
    bias: Tensor | None,
    out: Tensor,
    activation: str | None,
    accumulate: bool,
) -> Tensor:
    """As `matmul`, in at most `splits` parts."""
    tokens, (rows, inputs), block = x.shape[0], weight.shape, 512
    share = ceil_div(inputs, splits * tile.depth) * tile.depth
    splits = ceil_div(inputs, share)
    partials = x.new_empty(splits, tokens, rows, dtype=torch.float32)
    _partial_kernel[splits, ceil_div(rows, tile.rows), ceil_div(tokens, tile.tokens)](
        x, *operands(weight, torch.uint8), partials, x.stride(0), tokens, rows, inputs, share,
        tile.tokens, tile.rows, tile.depth, inputs % tile.depth == 0,
        num_warps=tile.warps, num_stages=tile.stages, **gpu.launch,
    )  # fmt: skip
    _finish_kernel[tokens, ceil_div(out.shape[1], block)](
        partials, bias, out, tokens, out.shape[1], activation, accumulate, splits, block,
        **gpu.launch,
    )  # fmt: skip
    return out
