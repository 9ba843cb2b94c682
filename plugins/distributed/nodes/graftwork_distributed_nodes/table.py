"""The keys and values through which ranks find each other. Node 0 holds them."""

import threading
import time
from collections.abc import Callable

from msgspec import Struct

from graftwork_distributed_nodes.wire import Wire

_POLL_SECONDS = 0.02


class Get(Struct, tag=True):
    key: str


class Set(Struct, tag=True):
    key: str
    value: bytes
    only_if: bytes | None = None
    """What it must be now. A missing key counts as empty."""


class Add(Struct, tag=True):
    key: str
    amount: int


class Delete(Struct, tag=True):
    key: str


Operation = Get | Set | Add | Delete


class Table:
    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}
        self._lock = threading.Lock()

    def apply(self, operation: Operation) -> bytes | None:
        """The key's value afterwards, or the one that was deleted. Nothing waits."""
        values = self._values
        with self._lock:
            match operation:
                case Set(key, value, only_if) if only_if in (None, values.get(key, b"")):
                    values[key] = value
                case Add(key, amount):
                    values[key] = b"%d" % (int(values.get(key, 0)) + amount)
                case Delete(key):
                    return values.pop(key, None)
            return values.get(operation.key)


def ask(wire: Wire, operation: Operation) -> bytes | None:
    wire.send(operation)
    value: bytes | None = wire.receive(bytes | None)
    return value


def await_value(apply: Callable[[Operation], bytes | None], key: str, seconds: float) -> bytes:
    """It polls, so that a thread that waits doesn't keep the wire from the others."""
    deadline = time.monotonic() + seconds
    while (value := apply(Get(key))) is None:
        if time.monotonic() > deadline:
            raise RuntimeError(f"No rank set {key!r} within {seconds:g} s.")
        time.sleep(_POLL_SECONDS)
    return value
