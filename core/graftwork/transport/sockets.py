"""A link between two processes: MessagePack over ZeroMQ sockets in a private directory."""

import math
import os
import tempfile
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Generic, TypeVar

import zmq

from graftwork.transport.codec import Decoder, encode
from graftwork.transport.messages import Frame, FromLoop, ToLoop

Sent = TypeVar("Sent")
Received = TypeVar("Received")

OWNER = 0
"""The seat of the front end that started the loop."""

# A Unix socket's path has at most 103 bytes on macOS, and ours add up to 29 to this.
_MAX_TEMP_PATH = 74


class SocketLink(Generic[Sent, Received]):
    """`receive` and `close` belong to one thread at a time."""

    def __init__(self, *, inbox: Path, outbox: Path, received: Any, linger_ms: int) -> None:
        self._decoder = Decoder[Received](received)
        self._sending = threading.Lock()
        self._context = zmq.Context()
        self._inbox = self._context.socket(zmq.PULL)
        self._inbox.bind(f"ipc://{inbox}")
        # A connecting socket with no high-water mark queues even while its peer is absent.
        self._outbox = self._context.socket(zmq.PUSH)
        self._outbox.setsockopt(zmq.SNDHWM, 0)
        self._outbox.setsockopt(zmq.LINGER, linger_ms)
        self._outbox.connect(f"ipc://{outbox}")

    def send(self, message: Sent) -> None:
        payload, frames = encode(message)
        with self._sending:
            if frames:
                self._outbox.send_multipart([payload, *(f.data for f in frames)], copy=False)
            else:
                self._outbox.send(payload)

    def receive(self, timeout: float | None) -> list[Received]:
        if timeout != 0:
            self._inbox.poll(_milliseconds(timeout))
        messages = []
        while self._inbox.getsockopt(zmq.EVENTS):
            payload, frames = self._inbox.recv(), []
            while self._inbox.getsockopt(zmq.RCVMORE):
                frames.append(Frame(self._inbox.recv(copy=False).buffer))
            messages.append(self._decoder.decode(payload, frames))
        return messages

    def close(self) -> None:
        with self._sending:
            self._context.destroy()


def wait_for_any(links: Iterable[SocketLink[Any, Any] | int], timeout: float | None) -> bool:
    """Whether one of these links or file descriptors has something to receive within `timeout`."""
    poller = zmq.Poller()
    for link in links:
        poller.register(link if isinstance(link, int) else link._inbox, zmq.POLLIN)
    return bool(poller.poll(_milliseconds(timeout)))


def _milliseconds(timeout: float | None) -> int | None:
    return None if timeout is None else math.ceil(timeout * 1000)


def private_directory() -> Path:
    """A new directory that only this user can enter, with a path short enough for sockets."""
    fits = len(os.fsencode(tempfile.gettempdir())) <= _MAX_TEMP_PATH
    return Path(tempfile.mkdtemp(prefix="graftwork-", dir=None if fits else "/tmp"))


def loop_address(directory: Path, seat: int) -> Path:
    return directory / f"loop{seat or ''}"


def _frontend_address(directory: Path, seat: int) -> Path:
    return directory / f"front{seat or ''}"


def frontend_link(directory: Path, seat: int) -> SocketLink[ToLoop, FromLoop]:
    inbox, outbox = _frontend_address(directory, seat), loop_address(directory, seat)
    return SocketLink(inbox=inbox, outbox=outbox, received=FromLoop, linger_ms=0)


def loop_link(directory: Path, seat: int) -> SocketLink[FromLoop, ToLoop]:
    # The owner's lingers so that a last `Failed` gets out. A guest may be gone, and can't wait.
    inbox, outbox = loop_address(directory, seat), _frontend_address(directory, seat)
    linger_ms = 2000 if seat == OWNER else 0
    return SocketLink(inbox=inbox, outbox=outbox, received=ToLoop, linger_ms=linger_ms)
