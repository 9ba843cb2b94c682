"""The gated delta rule. A program holds some columns of one head's state, which are independent."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graftwork.api import Sequences
from graftwork_kernels_triton.device import Gpu, await_inputs, ceil_div, power_of_two

_COLUMNS = 32
# Chunks of 16 tokens. With 32, heads of 128 no longer fit in the registers.
_CHUNK_LEVELS = 4


@triton.jit
def _unit(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    x = tl.load(pointers, mask, 0.0).to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + 1e-6)


@triton.jit
def _gates(
    gates: tl.tensor, decay: tl.tensor, real: tl.tensor, HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The strength of a write, and the logarithm of the decay. Both are zero for padding."""
    strength = tl.sigmoid(tl.load(gates, real, 0.0).to(tl.float32))
    step = tl.load(gates + HEADS, real, 0.0).to(tl.float32) + tl.load(decay + HEADS)
    small = tl.exp(-tl.abs(step))
    # The heads with the longest memory have steps so small that adding one would round them away.
    softplus = tl.maximum(step, 0) + tl.where(
        small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small)
    )
    return tl.where(real, strength, 0), tl.where(real, -tl.exp(tl.load(decay)) * softplus, 0)


@triton.jit
def _invert(lower: tl.tensor, LEVELS: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """`(1 + lower) ** -1` for a strictly lower triangle, in diagonal blocks of doubling size."""
    index = tl.arange(0, 1 << LEVELS)
    apart = index[:, None] ^ index[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    for level in tl.static_range(1, LEVELS):
        corners = tl.where(apart >> level == 1, lower, 0.0)
        inverse -= tl.dot(
            tl.dot(inverse, corners, input_precision=PRECISION), inverse, input_precision=PRECISION
        )
    return inverse


@triton.jit
def _delta_kernel(
    qkv: tl.tensor,
    gates: tl.tensor,
    decay: tl.tensor,
    states: tl.tensor,
    slots: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    qkv_stride: tl.tensor,
    gate_stride: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
    LEVELS: tl.constexpr,
    PRECISION: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A chunk has `2 ** LEVELS` tokens."""
    blocks: tl.constexpr = (VALUE_DIM + COLUMNS - 1) // COLUMNS
    sequence, head = tl.program_id(0) // (HEADS * blocks), tl.program_id(0) // blocks % HEADS
    columns = (tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    dims = tl.arange(0, KEY_BLOCK)
    in_key, in_value = dims[None, :] < KEY_DIM, columns < VALUE_DIM
    queries = qkv + head // (HEADS // KEY_HEADS) * KEY_DIM + dims[None, :]
    values = qkv + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + columns
    out += head * VALUE_DIM + columns
    await_inputs(CHAINED)
    states += (tl.load(slots + sequence).to(tl.int64) * HEADS + head) * (KEY_DIM * VALUE_DIM)
    cells, in_state = dims[:, None] * VALUE_DIM + columns, (dims[:, None] < KEY_DIM) & in_value
    state = tl.load(states + cells, in_state, 0.0).to(tl.float32)
    if bounds is None:
        token = sequence.to(tl.int64)
        query = _unit(queries + token * qkv_stride, in_key) * KEY_DIM**-0.5
        key = tl.trans(_unit(queries + KEY_HEADS * KEY_DIM + token * qkv_stride, in_key))
        value = tl.load(values + token * qkv_stride, in_value, 0.0).to(tl.float32)
        own = gates + token * gate_stride + head
        strength, log_decay = _gates(own, decay + head, token >= 0, HEADS)
        state *= tl.exp(log_decay)
        state += key * (strength * (value - tl.sum(key * state, 0, keep_dims=True)))
        result = tl.sum(tl.trans(query) * state, 0, keep_dims=True)
        tl.store(out + token * (HEADS * VALUE_DIM), result, in_value)
    else:
        index, end = tl.arange(0, 1 << LEVELS), tl.load(bounds + sequence + 1)
        for first in range(tl.load(bounds + sequence), end, 1 << LEVELS):
            tokens = (first + index).to(tl.int64)
            rows, real = tokens[:, None] * qkv_stride, tokens[:, None] < end
            query = _unit(queries + rows, real & in_key) * KEY_DIM**-0.5
            key = _unit(queries + KEY_HEADS * KEY_DIM + rows, real & in_key)
            value = tl.load(values + rows, real & in_value, 0.0).to(tl.float32)
            own = gates + tokens * gate_stride + head
            strength, log_decay = _gates(own, decay + head, tokens < end, HEADS)
            since_start, whole = tl.cumsum(log_decay, 0), tl.sum(log_decay, 0)
            kept, age = tl.exp(since_start)[:, None], index[:, None] - index[None, :]
            between = tl.exp(
                tl.where(age >= 0, since_start[:, None] - since_start[None, :], -float("inf"))
            )
            overlaps = tl.dot(key, tl.trans(key), input_precision=PRECISION) * between
            inverse = _invert(tl.where(age > 0, strength[:, None] * overlaps, 0), LEVELS, PRECISION)
            errors = value - kept * tl.dot(key, state, input_precision=PRECISION)
            writes = tl.dot(inverse, strength[:, None] * errors, input_precision=PRECISION)
            scores = tl.dot(query, tl.trans(key), input_precision=PRECISION) * between
            result = kept * tl.dot(query, state, input_precision=PRECISION)
            result += tl.dot(scores, writes, input_precision=PRECISION)
            tl.store(out + tokens[:, None] * (HEADS * VALUE_DIM), result, real & in_value)
            writes *= tl.exp(whole - since_start)[:, None]
            state = state * tl.exp(whole) + tl.dot(tl.trans(key), writes, input_precision=PRECISION)
    tl.store(states + cells, state, in_state)


def gated_delta(
    gpu: Gpu, qkv: Tensor, gates: Tensor, decay: Tensor, state: Tensor, sequences: Sequences
) -> Tensor:
    _, heads, key_dim, value_dim = state.shape
    key_heads = (qkv.shape[1] - heads * value_dim) // (2 * key_dim)
    out = qkv.new_empty(qkv.shape[0], heads * value_dim)
    _delta_kernel[(sequences.slots.shape[0] * heads * ceil_div(value_dim, _COLUMNS),)](
        qkv, gates, decay.contiguous(), state, sequences.slots, sequences.bounds, out,
        qkv.stride(0), gates.stride(0), heads, key_heads, key_dim, value_dim,
        max(16, power_of_two(key_dim)), _COLUMNS, _CHUNK_LEVELS,
        "ieee" if qkv.dtype == torch.float32 else None, num_stages=1, **gpu.launch,
    )  # fmt: skip
    return out
