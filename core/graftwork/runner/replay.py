"""Runs a piece of device work from its recording, where the platform can make one."""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar, cast

from graftwork.api import Recorder

T = TypeVar("T")


def bucket(sizes: Sequence[int], size: int) -> int | None:
    """The smallest of the ascending `sizes` that holds `size`."""
    index = bisect_left(sizes, size)
    return sizes[index] if index < len(sizes) else None


class Replayer:
    """Until `start`, it has no sizes and so nothing is recorded."""

    def __init__(self) -> None:
        self.decode_sizes: Sequence[int] = ()
        self.mixed_sizes: Sequence[int] = ()
        self.recording = False
        self._recordings: dict[Hashable, Callable[[], Any]] = {}

    def start(self, recorder: Recorder, max_requests: int, max_tokens: int) -> None:
        self.recorder = recorder
        self.decode_sizes = sorted({min(size, max_requests) for size in recorder.decode_sizes})
        self.mixed_sizes = sorted({min(size, max_tokens) for size in recorder.mixed_sizes})

    def stop(self) -> None:
        """Drop every recording, and make no more until `start`."""
        self.decode_sizes = self.mixed_sizes = ()
        self._recordings.clear()

    def run(self, key: Hashable, step: Callable[[], T]) -> T:
        """Equal keys promise the same ops on the same buffers. A new key is recorded for later."""
        if replay := self._recordings.get(key):
            return cast(T, replay())
        result = step()
        self.recording = True
        try:
            self._recordings[key] = self.recorder.record(step)
        finally:
            self.recording = False
        return result
