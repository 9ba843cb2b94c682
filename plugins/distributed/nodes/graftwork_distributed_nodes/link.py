"""A node's wires to the others: one, or on node 0 one for each."""

import queue
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress

from graftwork.api import EngineError, NodeLink
from graftwork_distributed_nodes.wire import Wire


class WireLink(NodeLink):
    def __init__(
        self, wires: Mapping[int, Wire], silence: int, on_close: Callable[[], None] = lambda: None
    ) -> None:
        self._wires = wires
        self._silence = silence
        self._on_close = on_close
        self._inbox = queue.SimpleQueue[tuple[int, bytes] | EngineError]()
        for node, wire in wires.items():
            wire.set_timeout(None)
            name = f"graftwork-node-{node}"
            threading.Thread(target=self._read, args=(node, wire), name=name, daemon=True).start()

    def send(self, message: bytes) -> None:
        for wire in self._wires.values():
            with suppress(OSError):  # Its reader reports it.
                wire.send(message)

    def receive(self, timeout: float) -> tuple[int, bytes] | None:
        try:
            arrival = self._inbox.get(timeout=timeout)
        except queue.Empty:
            return None
        if isinstance(arrival, EngineError):
            raise arrival
        return arrival

    def close(self) -> None:
        self._on_close()
        for wire in self._wires.values():
            wire.close()

    def _read(self, node: int, wire: Wire) -> None:
        try:
            while True:
                self._inbox.put((node, wire.receive(bytes)))
        except ConnectionError as error:
            fate = f"has gone: {error.strerror or error}"
        except OSError:
            fate = f"has been out of reach for node_silence_timeout ({self._silence} s)"
        self._inbox.put(EngineError(f"Node {node} {fate}."))
