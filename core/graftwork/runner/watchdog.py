"""Notices a step that never ends."""

import threading
import time
from collections.abc import Callable


class Watchdog:
    """Calls `on_timeout`, from its own thread, if a `with` block lasts over `timeout` seconds."""

    def __init__(self, timeout: float, on_timeout: Callable[[], None]) -> None:
        self._timeout = timeout
        self._on_timeout = on_timeout
        self._entered: float | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="graftwork-watchdog", daemon=True).start()

    def __enter__(self) -> None:
        self._entered = time.monotonic()

    def __exit__(self, *error: object) -> None:
        self._entered = None

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(min(self._timeout / 4, 5.0)):
            entered = self._entered
            if entered is not None and time.monotonic() - entered > self._timeout:
                self._on_timeout()
                return
