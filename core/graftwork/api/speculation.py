"""The contract for guessing a request's next tokens, so that one step can check several.

A draft is accepted only where it equals the token that the model draws. So a proposer decides how
fast a request is, and never what it says.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from graftwork.api.models import Model, ModelContext
from graftwork.api.providers import Context

if TYPE_CHECKING:
    from torch import Tensor

    from graftwork.api.hardware import Platform


@dataclass(frozen=True, kw_only=True)
class DraftRequest:
    row: int
    """Its row in the device's tables. Another request may have it in the next call."""
    token_ids: array[int]
    """The prompt and all output so far. Read-only, and valid during the call."""
    max_drafts: int
    """At least one."""


@dataclass(frozen=True, kw_only=True)
class Drafts:
    counts: Sequence[int]
    """For each request, from zero to its `max_drafts`."""
    token_ids: Sequence[int] | Tensor
    """Each request's chain in turn. A tensor is int32, and may be work that is only launched."""


class Proposer(ABC):
    def __init__(self, context: ProposerContext) -> None:
        self.context = context

    @abstractmethod
    def propose(self, requests: Sequence[DraftRequest]) -> Drafts:
        """Guess what follows each request's tokens, without waiting for the device.

        It is called only for the steps and requests where drafts are likely to pay, so a request
        may have gained any number of tokens since the last call.
        """


class DraftHead(Model):
    """Drafts from what the target computed. Position `p` takes its features and token `p + 1`.

    `forward` finds them in `Batch.features`, and returns its guess at those of position `p + 1`.
    `logits` turns that into scores over the target's vocabulary.
    """

    tapped_layers: Sequence[int] = ()
    """The target's layers whose input `features` needs. Each is below its `num_tappable`."""

    @abstractmethod
    def features(self, tapped: Sequence[Tensor], final: Tensor) -> Tensor:
        """`[tokens, hidden_size]`, which core keeps beside the KV. Runs in each target step."""


@dataclass(frozen=True, kw_only=True)
class DraftCheckpoint:
    path: str
    revision: str | None = None
    load_format: str | None = None
    """None is the target's."""
    head: Callable[[ModelContext], DraftHead] | None = None
    """None means a whole model with the target's tokenizer, built by its architecture."""


@dataclass(frozen=True, kw_only=True)
class ProposerContext(Context):
    platform: Platform
    target: Model
    """Its weights are loaded later."""
    max_drafts: int
    load: Callable[[DraftCheckpoint], Proposer]
    """Gives a proposer that runs a checkpoint, with its KV in the requests' pages. Call it once."""
