"""Records steps as graphs, which the vendors' runtimes capture alike."""

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from graftwork.api import Recorder

logger = logging.getLogger("graftwork")

T = TypeVar("T")

_abandoned: list[Any] = []
"""The allocator of pinned memory still points to these."""


@dataclass(frozen=True, kw_only=True)
class GraphApi:
    """A vendor's names for the calls."""

    new_graph: Callable[[], Any]
    new_pool: Callable[[], Any]
    leave_pool: Callable[[Any], None]
    """Stops the allocator from serving this pool."""
    capture_keywords: Mapping[str, str] = field(default_factory=dict)
    scarce: bool = False
    """The device holds few graphs, so by default only powers of two are captured."""


THREAD_LOCAL = {"capture_error_mode": "thread_local"}
"""With `in_process`, the caller's own threads may go on using the device during a capture."""


class GraphRecorder(Recorder):
    """All graphs share one memory pool, which is safe because they never run side by side."""

    def __init__(
        self, api: GraphApi, decode_sizes: Sequence[int], mixed_sizes: Sequence[int]
    ) -> None:
        self._api = api
        self.decode_sizes = decode_sizes
        self.mixed_sizes = mixed_sizes
        self._pieces: list[Callable[[], None]] = []
        self.renew_pool()

    def renew_pool(self) -> None:
        """A pool can't be used again once its graphs are gone, or a capture has broken off."""
        self._pool = self._api.new_pool()

    def record(self, step: Callable[[], T]) -> Callable[[], T]:
        self._begin()
        try:
            result = step()
            self._end()
        except RuntimeError as error:
            self._abandon()
            logger.warning("A step can't be captured, and runs without a graph: %s", error)
            return step
        finally:
            pieces, self._pieces = self._pieces, []
            del self._graph

        def replay() -> T:
            for piece in pieces:
                piece()
            return result

        return replay

    def interrupt(self, work: Callable[[], None]) -> None:
        self._end()
        self._pieces.append(work)
        self._begin()

    def _abandon(self) -> None:
        try:
            self._end()
        except RuntimeError:
            # torch leaves a capture that the driver has given up on registered with allocators.
            with suppress(RuntimeError):
                self._api.leave_pool(self._pool)
            _abandoned.append(self._graph)
        self.renew_pool()

    def _begin(self) -> None:
        self._graph = self._api.new_graph()
        self._graph.capture_begin(self._pool, **self._api.capture_keywords)

    def _end(self) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"The \w+ Graph is empty")
            self._graph.capture_end()
        self._pieces.append(self._graph.replay)
