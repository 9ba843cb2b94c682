"""The contracts for running one model on several processes, its ranks. Rank 0 leads."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graftwork.api.errors import EngineError
from graftwork.api.providers import Context, Provider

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
    def all_to_all(self, tensor: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Give each rank in turn so many of its rows, and return those that they give this one."""


@dataclass(frozen=True)
class Stage:
    """A place in a pipeline. Each stage computes a run of the layers."""

    index: int = 0
    count: int = 1

    @property
    def is_first(self) -> bool:
        return self.index == 0

    @property
    def is_last(self) -> bool:
        return self.index == self.count - 1


@dataclass(frozen=True, kw_only=True)
class Node:
    """One of the separately started programs that run an engine's ranks. Node 0 serves."""

    rank: int = 0
    count: int = 1
    local_rank: int = 0
    """Its place among the `local_count` nodes that divide this machine's devices between them."""
    local_count: int = 1

    def share(self, size: int) -> range:
        """Those of `size` ranks that run here."""
        each = size // self.count
        return range(self.rank * each, (self.rank + 1) * each)


@dataclass(frozen=True, kw_only=True)
class LauncherProvider(Provider):
    """A launcher that spans nodes once it is named. A plain `Provider` keeps to one."""

    locate: Callable[[Any], Node]
    """Given its options, says where this process is, or raises `ConfigurationError`. Is cheap."""


@dataclass(frozen=True, kw_only=True)
class LauncherContext(Context):
    rank: int | None
    """None in a process that looks after ranks and is not one."""
    size: int
    """The ranks of all replicas, through which `rank` counts."""
    directory: Path
    """Private to the engine's processes on this node, and removed when they end."""
    node: Node = Node()
    timeout: float = 300.0
    """Seconds to wait for the other nodes to come."""


class NodeLink(ABC):
    """Carries messages, in order, between node 0 and each other node."""

    @abstractmethod
    def send(self, node: int, message: bytes) -> None:
        """Queue a message of any length, without waiting. One for a lost node is dropped."""

    @abstractmethod
    def receive(self, timeout: float) -> tuple[int, bytes | EngineError] | None:
        """The next message and its node, if one comes in time.

        After the last message of a node that has ended or been cut off, and within seconds of
        that, an error that names the node comes in a message's place.
        """

    @abstractmethod
    def fileno(self) -> int:
        """A descriptor that is readable while `receive` has something to give."""

    @abstractmethod
    def close(self) -> None:
        """What has been sent still arrives. May be called twice."""


@dataclass(frozen=True, kw_only=True)
class Rendezvous:
    store: Store
    """Shared by the ranks of this engine alone."""
    address: str
    """The one address on which this rank may listen for the others."""
    key: bytes = field(default=b"", repr=False)
    """Known to this engine's ranks alone. Those on different nodes prove themselves and sign
    their messages with it, unless it is empty."""


class Launcher(ABC):
    """Brings an engine's ranks together. Each builds one, and so does each node."""

    def __init__(self, context: LauncherContext) -> None:
        self.context = context

    def link_nodes(self) -> NodeLink:
        """Wait until all the nodes have come, or raise and say which did not.

        With several nodes, each calls it once before any rank exists, and closes the link last.
        """
        raise NotImplementedError(f"{type(self).__name__} keeps to one node.")

    def link_replicas(self) -> NodeLink:
        """A second link, for requests and their results, if there are several replicas.

        Another process on each node calls it once, while the first link is open.
        """
        raise NotImplementedError(f"{type(self).__name__} keeps to one node.")

    @abstractmethod
    def start(self, command: Sequence[str], ranks: Sequence[int]) -> None:
        """Run `command` on this node for each of a replica's `ranks`, with it as a last argument.

        It returns at once. A rank exits when its standard input closes, so keep a pipe to it open.
        """

    @abstractmethod
    def rendezvous(self) -> Rendezvous:
        """Called once, before any collective exists."""

    @abstractmethod
    def lost(self) -> str | None:
        """What became of a rank from `start` that has ended, if any. Polled from any thread."""

    @abstractmethod
    def close(self) -> None:
        """End what `start` has started, and wait for it. May be called twice, from any thread."""
