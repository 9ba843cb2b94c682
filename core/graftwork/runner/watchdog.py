"""Notices work on the step loop's thread that never ends."""

import threading
import time
from collections.abc import Callable


class Watch:
    """A limit on the time that a `with` block may take."""

    def __init__(self, seconds: float, complaint: str) -> None:
        self.seconds = seconds
        self.complaint = f"{complaint} ({seconds:g} s)."
        self.entered: float | None = None

    def __enter__(self) -> None:
        self.entered = time.monotonic()

    def __exit__(self, *error: object) -> None:
        self.entered = None


class Watchdog:
    """Calls `on_timeout` with a complaint, from its own thread, if a watch runs out."""

    def __init__(
        self, timeout: float, dist_timeout: float, on_timeout: Callable[[str], None]
    ) -> None:
        self.step = Watch(timeout, "A step took longer than watchdog_timeout")
        # A call may wait for a trainer for so long, and then fails without harm to the engine.
        self.call = Watch(
            timeout + 2 * dist_timeout,
            "A call, such as a weight update, took longer than watchdog_timeout plus twice "
            "dist_timeout",
        )
        self._on_timeout = on_timeout
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="graftwork-watchdog", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(min(self.step.seconds / 4, 5.0)):
            for watch in (self.step, self.call):
                entered = watch.entered
                if entered is not None and time.monotonic() - entered > watch.seconds:
                    self._on_timeout(watch.complaint)
                    return
