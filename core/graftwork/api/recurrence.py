"""The contract for layers that keep a state of fixed size for each request, in the place of KV."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import torch
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class RecurrentSpec:
    states: tuple[tuple[tuple[int, ...], torch.dtype], ...]
    """The shape and dtype of each tensor that a request holds. All are zero at position 0."""
    input_widths: tuple[int, ...]
    """Inputs and the output are `[tokens, width]`, in the model's dtype."""
    output_width: int


@dataclass(frozen=True, kw_only=True)
class Sequences:
    """Runs of tokens, end to end, each of which goes on from one request's state."""

    slots: Tensor
    """int32 `[sequences]`: where each one's state is. Only padding repeats a slot."""
    bounds: Tensor | None = None
    """int32 `[sequences + 1]`: where each starts, and the last ends. None means one token each."""
    lengths: Sequence[int] = ()
    """On the host, and given with `bounds`. Work on such sequences is never recorded."""


class Recur(Protocol):
    def __call__(self, layer: int, advance: Callable[..., Tensor], /, *inputs: Tensor) -> Tensor:
        """Run the part of a layer that has state. The result is valid until the next call.

        `advance(sequences, states, *inputs)` is called for each part of the batch, perhaps between
        recorded pieces, so it may use only its arguments and weights. It updates the contiguous
        `[slots, *shape]` tensors `states` in place, and returns the output for those tokens.
        """
