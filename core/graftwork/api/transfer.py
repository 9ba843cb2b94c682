"""The contract for moving a prompt's KV from a prefill server to a decode server.

A request has a half on each. Core copies pages between the device and `TransferContext.buffer`. A
transfer brings the halves together, hands out the buffer and carries bytes between two of them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from graftwork.api.providers import Context

if TYPE_CHECKING:
    from numpy.typing import NDArray


@dataclass(frozen=True, kw_only=True)
class TransferContext(Context):
    role: Literal["prefill", "decode"]
    buffer: NDArray[Any]
    """Host bytes, which stay where they are until `close` has returned."""
    host: str
    """The one address to listen on."""
    port: int
    """Where decode servers look for a prefill server. With 0 it takes a free one."""
    timeout: float
    """Seconds that a half may wait for the other, and a decode half then for its bytes."""
    dp_rank: int = 0
    dp_size: int = 1
    """Each replica has a transfer of its own, and any of them may get a request's half."""


@dataclass(frozen=True, kw_only=True)
class Meeting:
    """Two halves belong together if `room` and `sample` are equal."""

    host: str
    """With `port`, the prefill server. They come from a caller, and only a decode half has them."""
    port: int
    room: int
    sample: int = 0


@dataclass(frozen=True, kw_only=True)
class Half:
    """This server's part of one request."""

    request_id: str
    meeting: Meeting
    size: int
    """Its bytes, which fit the buffer. There may be none."""
    terms: Mapping[str, str] = field(default_factory=dict)
    """Halves whose terms differ both fail, with a message that names the term."""


@dataclass(frozen=True)
class Grant:
    """The request's bytes lie at `offset` in the buffer, and are core's until it calls `release`.

    On a prefill server the other half is waiting, and they are to be filled. On a decode server
    they have arrived, with the `note`.
    """

    request_id: str
    offset: int
    """A multiple of 8."""
    note: bytes = b""


@dataclass(frozen=True)
class Setback:
    """Why a half can't go on."""

    reason: Literal["abort", "invalid", "overloaded", "error"]
    """After `abort`, the caller gets an empty result. The others are raised."""
    message: str


@dataclass(frozen=True)
class Outcome:
    """The last event of a half. Without a setback, a prefill half's bytes have been delivered."""

    request_id: str
    setback: Setback | None = None


class KVTransfer(ABC):
    """It is called on the step loop's thread. Only `close` may block."""

    port: int | None = None
    """The one that a prefill server has taken, if it listens."""

    def __init__(self, context: TransferContext) -> None:
        self.context = context

    @abstractmethod
    def open(self, half: Half) -> None:
        """Start on it. `poll` tells what becomes of it."""

    @abstractmethod
    def decline(self, meeting: Meeting, setback: Setback) -> None:
        """This half will never be opened. The other, now or when it comes, gets the setback."""

    @abstractmethod
    def send(self, request_id: str, note: bytes) -> None:
        """A prefill half's grant has been filled."""

    @abstractmethod
    def release(self, request_id: str, setback: Setback) -> None:
        """Called once for each `open`, at any time. The other half, if it waits, gets `setback`."""

    @abstractmethod
    def poll(self) -> Sequence[Grant | Outcome]:
        """The events since the last call, in order. Some may be of halves released meanwhile."""

    @abstractmethod
    def close(self) -> None:
        """May be called twice."""
