"""The contracts for running one model on several processes, its ranks. Rank 0 leads."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from graftwork.api.providers import Context

if TYPE_CHECKING:
    from torch import Tensor
    from torch._C._distributed_c10d import Store


class Ranks(ABC):
    """Collectives on contiguous device tensors. Every rank makes the same calls in one order."""

    rank: int
    size: int

    @abstractmethod
    def all_reduce(self, tensor: Tensor) -> None:
        """Replace it with its sum over the ranks."""

    @abstractmethod
    def all_gather(self, tensor: Tensor) -> Sequence[Tensor]:
        """That of each rank, in their order. All have one shape."""

    @abstractmethod
    def least(self, values: Sequence[int]) -> list[int]:
        """The smallest that any rank gives for each. It waits for them, so never in a step."""


@dataclass(frozen=True, kw_only=True)
class LauncherContext(Context):
    rank: int
    size: int
    directory: Path
    """Private to this replica's processes on this machine, and removed when they end."""


@dataclass(frozen=True, kw_only=True)
class Rendezvous:
    store: Store
    """Shared by the ranks of this replica alone, and empty at first."""
    address: str
    """The one address on which this rank may listen for the others."""


class Launcher(ABC):
    """Brings a replica's ranks together. Each builds one, and only the leader's starts any."""

    def __init__(self, context: LauncherContext) -> None:
        self.context = context

    @abstractmethod
    def start(self, command: Sequence[str]) -> None:
        """Run `command`, with the rank as a last argument, for each other rank that needs it.

        Returns at once. A rank exits when its standard input closes, so keep a pipe to it open.
        """

    @abstractmethod
    def rendezvous(self) -> Rendezvous:
        """Called once, before any collective exists."""

    @abstractmethod
    def lost(self) -> str | None:
        """What became of a rank that has ended, if any has. Polled from another thread."""

    @abstractmethod
    def close(self) -> None:
        """End what `start` has started, and wait for it. May be called twice, from any thread."""
