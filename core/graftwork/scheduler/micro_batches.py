"""Keeps every stage of a pipeline busy, each with requests of its own."""

from collections import deque
from collections.abc import Callable, Iterable

from graftwork.scheduler.request import Request


class MicroBatches:
    """A planned step is ahead until the last stage launches it, and only then are its tokens drawn.

    So a request that decodes is in at most one such step. A prompt's chunks may be in all of them.
    """

    def __init__(self, count: int, forget: Callable[[Request], None]) -> None:
        self._count = count
        self._forget = forget
        self._num_launched = 0
        self._ended: deque[list[Request]] = deque()
        """For each step that is ahead, oldest first."""

    def ready(self, requests: Iterable[Request]) -> list[Request]:
        return [request for request in requests if request.last_step < self._num_launched]

    def choose(self, decoding: list[Request]) -> list[Request]:
        """An even share of them, from those that have waited longest."""
        ready = sorted(self.ready(decoding), key=lambda request: request.last_step)
        return ready[: -(-len(decoding) // self._count)]

    def forget(self, request: Request) -> None:
        """It has ended. A step that is ahead still needs its adapter's slot and its grammar."""
        if (index := request.last_step - self._num_launched) < 0:
            self._forget(request)
        else:
            self._ended.extend([] for _ in range(index + 1 - len(self._ended)))
            self._ended[index].append(request)

    def launched(self) -> None:
        """The last stage has launched the oldest step that was ahead."""
        self._num_launched += 1
        for request in self._ended.popleft() if self._ended else ():
            self._forget(request)
