"""Records steps as CUDA graphs."""

import logging
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import torch

from graftwork.api import Recorder

logger = logging.getLogger("graftwork")

T = TypeVar("T")

_abandoned: list[torch.cuda.CUDAGraph] = []
"""The allocator of pinned memory still points to these."""


class GraphRecorder(Recorder):
    """All graphs share one memory pool, which is safe because they never run side by side."""

    def __init__(self, decode_sizes: Sequence[int], mixed_sizes: Sequence[int]) -> None:
        self.decode_sizes = decode_sizes
        self.mixed_sizes = mixed_sizes
        self._pieces: list[Callable[[], None]] = []
        self.renew_pool()

    def renew_pool(self) -> None:
        """A pool can't be used again once its graphs are gone, or a capture has broken off."""
        self._pool = torch.cuda.graph_pool_handle()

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
            # torch leaves a capture that CUDA has given up on registered with its allocators.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._pool)
            _abandoned.append(self._graph)
        self.renew_pool()

    def _begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        # With `in_process`, the caller's own threads may go on using the GPU meanwhile.
        self._graph.capture_begin(self._pool, capture_error_mode="thread_local")

    def _end(self) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            self._graph.capture_end()
        self._pieces.append(self._graph.replay)
