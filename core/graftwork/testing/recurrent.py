"""The kernel suite's checks of ops that keep state, against a loop over tokens in float64."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from graftwork.api import Kernels, Sequences
from graftwork.testing.formulas import plain_conv, plain_delta
from graftwork.testing.tensors import Tensors


@dataclass(frozen=True)
class Shape:
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    taps: int

    @property
    def width(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.heads * self.value_dim


SHAPES = {
    "plain": Shape(2, 4, 32, 32, 4),
    "odd": Shape(1, 3, 24, 40, 5),
    "narrow": Shape(2, 2, 8, 12, 2),
    "wide": Shape(1, 2, 128, 128, 4),
}
_NUM_SLOTS = 6
# Each step's slots, with their lengths unless it decodes. Slots 0 and 3 must stay as they are.
_STEPS = [([4, 1, 5, 2], [2, 70, 1, 32]), ([5, 4, 1], None), ([2, 5], [3, 1]), ([2], None)]


def check_causal_conv(kernels: Kernels, tensors: Tensors, shape: Shape) -> None:
    weight = tensors.normal(shape.width, shape.taps, std=0.5)
    state = tensors.normal(_NUM_SLOTS, shape.taps - 1, shape.width)
    _check(
        tensors,
        lambda x, *rest: kernels.causal_conv(x, tensors.send(weight), *rest),
        lambda x, state: plain_conv(x, weight, state),
        lambda count: [tensors.normal(count, shape.width)],
        state,
        tensors.send(state),
    )


def check_gated_delta(kernels: Kernels, tensors: Tensors, shape: Shape) -> None:
    # From heads that forget next to nothing, to those that forget everything at once.
    decay = torch.stack([torch.linspace(-5, 2, shape.heads), torch.linspace(-4, 1, shape.heads)])
    state = tensors.normal(_NUM_SLOTS, shape.heads, shape.key_dim, shape.value_dim)
    _check(
        tensors,
        lambda qkv, gates, *rest: kernels.gated_delta(qkv, gates, tensors.send(decay), *rest),
        lambda qkv, gates, state: plain_delta(qkv, gates, decay.double(), state),
        # The mean makes keys alike, so that a token's write depends on those before it.
        lambda count: [
            tensors.normal(count, shape.width, mean=1),
            tensors.normal(count, 2 * shape.heads, std=2),
        ],
        state,
        tensors.send(state.float()),
    )


def _check(
    tensors: Tensors,
    op: Callable[..., Tensor],
    formula: Callable[..., tuple[Tensor, Tensor]],
    draw: Callable[[int], list[Tensor]],
    state: Tensor,
    device_state: Tensor,
) -> None:
    def integers(values: list[int]) -> Tensor:
        return tensors.send(torch.tensor(values, dtype=torch.int32))

    for slots, lengths in _STEPS:
        bounds = integers([0, *accumulate(lengths)]) if lengths else None
        sequences = Sequences(slots=integers(slots), bounds=bounds, lengths=lengths or ())
        owners = torch.tensor(slots).repeat_interleave(torch.tensor(lengths or 1))
        inputs, expected = draw(len(owners)), []
        for slot, *token in zip(owners, *inputs, strict=True):
            result, state[slot] = formula(*token, state[slot])
            expected.append(result)
        strided = [tensors.send(x.repeat(1, 2))[:, : x.shape[1]] for x in inputs]
        out = op(*strided, device_state, sequences)
        assert out.dtype == tensors.dtype
        tensors.assert_close(tensors.fetch(out), torch.stack(expected))
        tensors.assert_close(tensors.fetch(device_state), state)
