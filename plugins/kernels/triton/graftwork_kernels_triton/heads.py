"""From projected heads to attention's inputs: per-head norms, rotary and the KV write."""

import triton
import triton.language as tl
from torch import Tensor

from graftwork.api import Batch
from graftwork.layers import AttentionInput
from graftwork_kernels_triton.device import Gpu, await_inputs, ceil_div, power_of_two
from graftwork_kernels_triton.pool import saturate


@triton.jit
def pair_elements(pairs: tl.tensor, HEAD_DIM: tl.constexpr, ROTATED: tl.constexpr) -> tl.tuple:
    """The two elements of each of a head's pairs. The first `ROTATED` pairs turn."""
    if 2 * ROTATED == HEAD_DIM:
        first = pairs
        second = pairs + ROTATED
    else:
        first = tl.where(pairs < ROTATED, pairs, pairs + ROTATED)
        second = tl.where(pairs < ROTATED, pairs + ROTATED, pairs + HEAD_DIM // 2)
    return first, second


@triton.jit
def load_angles(
    table: tl.tensor, position: tl.tensor, pairs: tl.tensor, ROTATED: tl.constexpr
) -> tl.tuple:
    row = table + position.to(tl.int64) * (2 * ROTATED) + pairs
    return tl.load(row, pairs < ROTATED, 1.0), tl.load(row + ROTATED, pairs < ROTATED, 0.0)


@triton.jit
def store_heads(
    x: tl.tensor,
    heads: tl.tensor,
    elements: tl.tensor,
    inside: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    token: tl.tensor,
    slot: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    """`heads` counts through those of the queries, then the keys, then the values."""
    offsets = heads * HEAD_DIM + elements
    pool = (slot.to(tl.int64) * KV_HEADS - HEADS) * HEAD_DIM
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS
    tl.store(queries + token.to(tl.int64) * (HEADS * HEAD_DIM) + offsets, x, inside & is_query)
    x = saturate(x, keys)
    tl.store(keys + pool + offsets, x, inside & ~is_query & ~is_value)
    tl.store(values + (pool - KV_HEADS * HEAD_DIM) + offsets, x, inside & is_value)


@triton.jit
def _heads_kernel(
    projected: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    eps: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    ALL_HEADS: tl.constexpr = HEADS + 2 * KV_HEADS
    token = tl.program_id(0)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    pairs = tl.arange(0, BLOCK_PAIRS)[None, :]
    in_head = pairs < HEAD_DIM // 2
    inside = (heads < ALL_HEADS) & in_head
    first, second = pair_elements(pairs, HEAD_DIM, ROTATED)
    slot = tl.load(slots + token)
    cos, sin = load_angles(table, tl.load(positions + token), pairs, ROTATED)
    if query_norm is not None:
        scale_a = tl.where(
            heads < HEADS, tl.load(query_norm + first, in_head), tl.load(key_norm + first, in_head)
        )
        scale_b = tl.where(
            heads < HEADS,
            tl.load(query_norm + second, in_head),
            tl.load(key_norm + second, in_head),
        )
    await_inputs(CHAINED)

    source = projected + token.to(tl.int64) * (ALL_HEADS * HEAD_DIM) + heads * HEAD_DIM
    plain_a = tl.load(source + first, inside, 0.0).to(tl.float32)
    plain_b = tl.load(source + second, inside, 0.0).to(tl.float32)
    a, b = plain_a, plain_b
    if query_norm is not None:
        inverse = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / HEAD_DIM + eps)
        a *= inverse * scale_a.to(tl.float32)
        b *= inverse * scale_b.to(tl.float32)
    is_value = heads >= HEADS + KV_HEADS
    store_heads(
        tl.where(is_value, plain_a, a * cos - b * sin), heads, first, inside,
        queries, keys, values, token, slot, HEADS, KV_HEADS, HEAD_DIM,
    )  # fmt: skip
    store_heads(
        tl.where(is_value, plain_b, b * cos + a * sin), heads, second, inside,
        queries, keys, values, token, slot, HEADS, KV_HEADS, HEAD_DIM,
    )  # fmt: skip


def finish_heads(gpu: Gpu, block: AttentionInput, projected: Tensor, batch: Batch) -> Tensor:
    """Write the keys and values in the contiguous `projected`, and return the queries."""
    spec, kv, table = block.spec, batch.kv[block.layer], block.rotary.table
    slots = batch.slots[block.layer]
    tokens, all_heads = projected.shape[0], spec.num_heads + 2 * spec.num_kv_heads
    queries = projected.new_empty(tokens, spec.num_heads, spec.head_dim)
    norms: tuple[Tensor | None, Tensor | None, float] = (None, None, 0.0)
    if block.query_norm and block.key_norm:
        norms = (block.query_norm.weight, block.key_norm.weight, block.query_norm.eps)
    block_heads = 16
    _heads_kernel[tokens, ceil_div(all_heads, block_heads)](
        projected, *norms, table, batch.positions, slots, queries, kv.keys, kv.values,
        spec.num_heads, spec.num_kv_heads, spec.head_dim, table.shape[1] // 2,
        block_heads, power_of_two(spec.head_dim // 2), **gpu.launch,
    )  # fmt: skip
    return queries
