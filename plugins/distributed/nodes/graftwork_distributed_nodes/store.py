"""A torch store over our own wire. torch's `TCPStore` would answer anyone who calls."""

import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import Self

from torch._C._distributed_c10d import Store

from graftwork_distributed_nodes.table import Add, Delete, Get, Operation, Set, ask, await_value
from graftwork_distributed_nodes.wire import Wire


class WireStore(Store):
    """torch calls it from its own threads, and doesn't keep it alive."""

    def __init__(self, wire: Wire, timeout: float) -> None:
        super().__init__()
        self._wire = wire
        self._patience = timeout
        self._lock = threading.Lock()

    def clone(self) -> Self:
        return self

    def set(self, key: str, value: str | bytes) -> None:
        self._apply(Set(key, _as_bytes(value)))

    def get(self, key: str) -> bytes:
        return await_value(self._apply, key, self._patience)

    def add(self, key: str, value: int) -> int:
        return int(self._apply(Add(key, value)) or 0)

    def compare_set(self, key: str, expected: str | bytes, desired: str | bytes) -> bytes:
        value = self._apply(Set(key, _as_bytes(desired), only_if=_as_bytes(expected)))
        return _as_bytes(expected) if value is None else value

    def delete_key(self, key: str) -> bool:
        return self._apply(Delete(key)) is not None

    deleteKey = delete_key  # The name by which torch calls it.

    def check(self, keys: Sequence[str]) -> bool:
        return all(self._apply(Get(key)) is not None for key in keys)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            await_value(self._apply, key, timeout.total_seconds() if timeout else self._patience)

    def _apply(self, operation: Operation) -> bytes | None:
        try:
            with self._lock:
                return ask(self._wire, operation)
        except OSError as error:
            raise RuntimeError(f"Node 0 can't be reached: {error}") from error


def _as_bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)
