"""The contracts for keeping KV below the device: a tier, and the storage behind it.

A tier knows a page by its name, a hash of its tokens, all that precede them, their images and the
request's namespace. The name says nothing of the model.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from graftwork.api.providers import Context

if TYPE_CHECKING:
    import torch

    from graftwork.api.hardware import Platform


@dataclass(frozen=True, kw_only=True)
class StorageContext(Context):
    settings: Mapping[str, Any] = field(default_factory=dict)
    """As the user gave them. Raise `ConfigurationError` for one that is unknown."""


class PageStorage(ABC):
    """Values by key, shared with other servers and later runs. It may drop any at any time.

    Keys are 64 hex digits. Several threads call it at once, and each call may block. Every
    failure, a timeout included, is an `OSError`. The tier checks what it reads.
    """

    def __init__(self, context: StorageContext) -> None:
        self.context = context

    @abstractmethod
    def count(self, keys: Sequence[str]) -> int:
        """How many of `keys` it has before the first that it lacks."""

    @abstractmethod
    def read(self, key: str) -> bytes | None:
        """None if it lacks the key."""

    @abstractmethod
    def write(self, key: str, value: bytes) -> None:
        """Add or replace a value. No reader ever sees a part of it."""

    @abstractmethod
    def clear(self) -> None:
        """Drop every page, whoever wrote it, and nothing else."""

    def close(self) -> None:  # noqa: B027
        """Give up connections."""


class TierIndex(ABC):
    """The scheduler's half: it decides what is kept where, holds no tensor and never blocks."""

    @property
    @abstractmethod
    def is_busy(self) -> bool:
        """Whether it has orders to give, or awaits a report. If so, `take_orders` is called."""

    @abstractmethod
    def committed(self, names: Sequence[bytes], pages: Mapping[bytes, int]) -> None:
        """A request has used `names`, from its start. `pages` keep theirs until `evicted`.

        Each request tells of a page once. A `clear` before the next orders may take this back.
        """

    @abstractmethod
    def evicted(self, pages: Sequence[int]) -> None:
        """These pages may be overwritten by the step that follows the next orders."""

    @abstractmethod
    def extend(self, names: Sequence[bytes], pages: Sequence[int]) -> Mapping[str, int]:
        """Fill leading `pages` before the next step. Returns how many, by each source's name."""

    def prepare(self, request_id: str, names: Sequence[bytes]) -> bool:
        """A new request could use these pages. False holds it until `take_prepared` names it."""
        return True

    def take_prepared(self) -> Collection[str]:
        return ()

    def forget(self, request_id: str) -> None:  # noqa: B027
        """The request has ended."""

    @abstractmethod
    def clear(self) -> None:
        """Forget every page, but for those in storage. Any device page may be overwritten."""

    @abstractmethod
    def clear_storage(self) -> Callable[[], str | None]:
        """Start on that, and return a poll: None, then a message. Either raises `RequestError`."""

    @abstractmethod
    def take_orders(self) -> Any:
        """Plain data for `TierMover.run`, taken after a step is planned and before its launch."""

    @abstractmethod
    def absorb(self, report: Any) -> None:
        """Take what `TierMover.run` returned. Each rank's mover gets all orders, and reports."""

    @abstractmethod
    def state(self) -> Mapping[str, int]:
        """Figures for `internal_states`."""


class TierMover(ABC):
    """The runner's half: it owns memory, copies and storage, and does as it is ordered."""

    @abstractmethod
    def run(self, orders: Any) -> Any:
        """Start on `orders`, wait for nothing, and report in plain data what has ended so far.

        Between ranks, both travel as MessagePack and arrive as built-in types.
        """

    @abstractmethod
    def weights_changed(self, names: Collection[str]) -> None:
        """These weights have just been replaced, on every rank, after a `TierIndex.clear`."""

    @abstractmethod
    def close(self) -> None: ...


@dataclass(frozen=True, kw_only=True)
class TierContext(Context):
    platform: Platform
    page_size: int
    pools: Sequence[torch.Tensor]
    """Contiguous, with pages as their first dimension. A page is its row in each of them."""
    weights: Mapping[str, torch.Tensor]
    settings: str
    """All that decides a page's bytes, besides its name and the weights."""
    build_storage: Callable[[str, StorageContext], PageStorage]
    num_ranks: int = 1
    """Each builds the tier, for its own pools and weights. Only the leader's index is used."""
    gather: Callable[[str], Sequence[str]] = lambda text: [text]
    """A short text from each process with a part of the model. It waits, so not in `run`."""


class CacheTier:
    """Two halves that share nothing but orders and reports, so that they can live apart."""

    index: TierIndex
    mover: TierMover

    def __init__(self, context: TierContext) -> None:
        self.context = context
