"""The short causal convolution of recurrent layers."""

import triton
import triton.language as tl
from torch import Tensor

from graftwork.api import Sequences
from graftwork_kernels_triton.device import Gpu, await_inputs, ceil_div, power_of_two

_MOST_PARTS = 32


@triton.jit
def _inputs_at(
    x: tl.tensor,
    earlier: tl.tensor,
    positions: tl.tensor,
    wanted: tl.tensor,
    stride: tl.tensor,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """Negative positions are in the state, and count back from `earlier`."""
    new = tl.load(x + positions.to(tl.int64) * stride, wanted & (positions >= 0), 0.0)
    old = tl.load(earlier + positions * CHANNELS, wanted & (positions < 0), 0.0)
    return new.to(tl.float32) + old.to(tl.float32)


@triton.jit
def _conv_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    state: tl.tensor,
    slots: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    TAP_BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    sequence, part = tl.program_id(0), tl.program_id(2)
    columns = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    inside = columns < CHANNELS
    await_inputs(CHAINED)
    if bounds is None:
        start, length = sequence, 1
    else:
        start = tl.load(bounds + sequence)
        length = tl.load(bounds + sequence + 1) - start
    x += start.to(tl.int64) * stride + columns
    out += start.to(tl.int64) * CHANNELS + columns
    earlier = state + (tl.load(slots + sequence).to(tl.int64) + 1) * (TAPS - 1) * CHANNELS + columns
    for first in range(part * TOKENS, length, tl.num_programs(2) * TOKENS):
        positions = (first + tl.arange(0, TOKENS))[:, None]
        wanted = inside & (positions < length)
        total = tl.zeros((TOKENS, BLOCK), tl.float32)
        for tap in tl.static_range(TAPS):
            values = _inputs_at(x, earlier, positions + (tap + 1 - TAPS), wanted, stride, CHANNELS)
            total += values * tl.load(weight + columns * TAPS + tap, inside, 0.0).to(tl.float32)
        tl.store(out + positions.to(tl.int64) * CHANNELS, total * tl.sigmoid(total), wanted)
    if part == 0:  # No other part reads the state.
        back = (tl.arange(0, TAP_BLOCK) + (1 - TAPS))[:, None]
        kept = inside & (back < 0)
        last = _inputs_at(x, earlier, length + back, kept, stride, CHANNELS)
        tl.debug_barrier()
        tl.store(earlier + back * CHANNELS, last, kept)


def causal_conv(gpu: Gpu, x: Tensor, weight: Tensor, state: Tensor, sequences: Sequences) -> Tensor:
    channels, taps = weight.shape
    out, tokens, block, parts = x.new_empty(x.shape), 1, 256, 1
    if sequences.bounds is not None:
        tokens, block = max(16, power_of_two(taps)), 128
        parts = min(ceil_div(max(sequences.lengths), tokens), _MOST_PARTS)
    _conv_kernel[(sequences.slots.shape[0], ceil_div(channels, block), parts)](
        x, weight.contiguous(), state, sequences.slots, sequences.bounds, out, x.stride(0),
        channels, taps, power_of_two(taps), tokens, block, num_stages=1, **gpu.launch,
    )  # fmt: skip
    return out
