"""A link between two processes: MessagePack over ZeroMQ sockets in a private directory."""

import os
import tempfile
import threading
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
import zmq

from graftwork.transport.messages import FromLoop, ToLoop

Sent = TypeVar("Sent")
Received = TypeVar("Received")

# A Unix socket's path has at most 103 bytes on macOS, and ours add up to 25 to this.
_MAX_TEMP_PATH = 75


class SocketLink(Generic[Sent, Received]):
    """`receive` and `close` belong to one thread at a time."""

    def __init__(self, *, inbox: Path, outbox: Path, received: Any, linger_ms: int) -> None:
        self._decoder: msgspec.msgpack.Decoder[Received] = msgspec.msgpack.Decoder(received)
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
        payload = msgspec.msgpack.encode(message)
        with self._sending:
            self._outbox.send(payload)

    def receive(self, timeout: float | None) -> list[Received]:
        if timeout != 0:
            self._inbox.poll(None if timeout is None else max(1, round(timeout * 1000)))
        messages = []
        while self._inbox.getsockopt(zmq.EVENTS):
            messages.append(self._decoder.decode(self._inbox.recv()))
        return messages

    def close(self) -> None:
        with self._sending:
            self._context.destroy()


def private_directory() -> Path:
    """A new directory that only this user can enter, with a path short enough for sockets."""
    fits = len(os.fsencode(tempfile.gettempdir())) <= _MAX_TEMP_PATH
    return Path(tempfile.mkdtemp(prefix="graftwork-", dir=None if fits else "/tmp"))


def frontend_link(directory: Path) -> SocketLink[ToLoop, FromLoop]:
    return SocketLink(
        inbox=directory / "front", outbox=directory / "loop", received=FromLoop, linger_ms=0
    )


def loop_link(directory: Path) -> SocketLink[FromLoop, ToLoop]:
    # It lingers so that a last `Failed` gets out before the process ends.
    return SocketLink(
        inbox=directory / "loop", outbox=directory / "front", received=ToLoop, linger_ms=2000
    )
