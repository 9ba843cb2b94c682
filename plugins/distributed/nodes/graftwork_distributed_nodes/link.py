"""A node's wires to the others: one, or on node 0 one for each."""

import queue
import socket
import threading
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress

from graftwork.api import EngineError, NodeLink
from graftwork_distributed_nodes.wire import Wire

_PIECE_BYTES = 2**22
"""A shorter piece is the last of its message."""


class WireLink(NodeLink):
    def __init__(
        self, wires: Mapping[int, Wire], silence: int, on_close: Callable[[], None] = lambda: None
    ) -> None:
        self._wires = wires
        self._silence = silence
        self._on_close = on_close
        self._inbox = deque[tuple[int, bytes | EngineError]]()
        self._arrived = threading.Condition()
        self._outboxes = {node: queue.SimpleQueue[bytes | None]() for node in wires}
        self._bell, self._ringer = socket.socketpair()
        """The first holds a byte while the inbox isn't empty."""
        self._writers = [_start(self._write, node) for node in wires]
        for node, wire in wires.items():
            wire.set_timeout(None)
            _start(self._read, node)

    def send(self, node: int, message: bytes) -> None:
        self._outboxes[node].put(message)

    def receive(self, timeout: float) -> tuple[int, bytes | EngineError] | None:
        with self._arrived:
            if not self._arrived.wait_for(lambda: self._inbox, timeout):
                return None
            if len(self._inbox) == 1:
                self._bell.recv(1)
            return self._inbox.popleft()

    def fileno(self) -> int:
        return self._bell.fileno()

    def close(self) -> None:
        self._on_close()
        for outbox in self._outboxes.values():
            outbox.put(None)
        for writer in self._writers:
            writer.join()
        for wire in self._wires.values():
            wire.close()
        self._ringer.close()
        self._bell.close()

    def _write(self, node: int) -> None:
        for message in iter(self._outboxes[node].get, None):
            with suppress(OSError):  # The reader reports it.
                for start in range(0, len(message) + 1, _PIECE_BYTES):
                    self._wires[node].send(message[start : start + _PIECE_BYTES])

    def _read(self, node: int) -> None:
        try:
            while True:
                pieces = [self._wires[node].receive(bytes)]
                while len(pieces[-1]) == _PIECE_BYTES:
                    pieces.append(self._wires[node].receive(bytes))
                self._deliver(node, b"".join(pieces))
        except ConnectionError as error:
            fate = f"has gone: {error.strerror or error}"
        except OSError:
            fate = f"has been out of reach for node_silence_timeout ({self._silence} s)"
        self._wires[node].close()  # So that the other end knows, if a message was damaged.
        with suppress(OSError):  # The link has been closed.
            self._deliver(node, EngineError(f"Node {node} {fate}."))

    def _deliver(self, node: int, arrival: bytes | EngineError) -> None:
        with self._arrived:
            if not self._inbox:
                self._ringer.send(b".")
            self._inbox.append((node, arrival))
            self._arrived.notify()


def _start(work: Callable[[int], None], node: int) -> threading.Thread:
    thread = threading.Thread(target=work, args=(node,), name=f"graftwork-node-{node}", daemon=True)
    thread.start()
    return thread
