"""The contract for bringing tokens to experts that other ranks hold, and the results back."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from graftwork.api.providers import Context

if TYPE_CHECKING:
    from torch import Tensor

    from graftwork.api.distributed import Ranks


@dataclass(frozen=True, kw_only=True)
class ExchangeContext(Context):
    ranks: Ranks
    """All that hold experts. They form equal runs, each of which brings one batch of tokens."""
    twins: Ranks | None
    """This rank's run, unless it is alone in it."""


@dataclass(frozen=True, kw_only=True)
class RoutedTokens:
    """One layer's tokens. Every rank brings as many, and at least one."""

    x: Tensor
    """`[tokens, hidden]`. A row of padding may be NaN, and must spoil no other."""
    ids: Tensor
    """int32 `[tokens, top_k]`: each token's experts, or -1 for none."""
    weights: Tensor
    """float32, like `ids`."""
    held: Sequence[range]
    """The experts of which each rank holds the whole or a share."""
    compute: Callable[[Tensor, Tensor, Tensor], Tensor]
    """This rank's part of the result for any `x`, `ids` and `weights`, in a new tensor."""
    may_wait: bool
    """Whether the step is never recorded, so that values may be read. All ranks agree."""


class TokenExchange(ABC):
    recordable = True
    """False has every step run unrecorded, and so with `may_wait`."""
    whole_experts = False
    """Whether `ep_size`, if it is left at 1, becomes `tp_size`."""

    def __init__(self, context: ExchangeContext) -> None:
        self.context = context

    @abstractmethod
    def run(self, tokens: RoutedTokens) -> Tensor:
        """For each of this rank's tokens, the sum of all the ranks' parts. All call it together."""


@dataclass(kw_only=True)
class ExpertGroup:
    """How experts are dealt out. Core tells `graftwork.layers`, and no plugin sees it."""

    exchange: TokenExchange
    ep_size: int
    """The ranks form so many runs, and those of a run split the same experts."""
    num_tokens: int = 0
    """To how many a step's tokens are padded, where the ranks have different batches."""
