"""The contract for recording what steps do. Core decides which steps."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from graftwork.api.providers import Context

if TYPE_CHECKING:
    from graftwork.api.hardware import Platform


@dataclass(frozen=True, kw_only=True)
class ProfilerContext(Context):
    platform: Platform
    activities: frozenset[str] | None = None
    """What the caller wants recorded, unchecked. None leaves it to the profiler."""
    with_stack: bool = False
    record_shapes: bool = False


class Profiler(ABC):
    """Built for each `start_profile`, by each replica's leader. Its failures end no request.

    The constructor raises `RequestError` for what it can't record, and starts nothing.
    """

    def __init__(self, context: ProfilerContext) -> None:
        self.context = context

    @abstractmethod
    def start(self) -> None:
        """Begin a trace, between two steps. Another may follow its `stop`."""

    @abstractmethod
    def stop(self, stem: Path) -> None:
        """The device is idle. Write the trace to files whose paths begin with `stem`."""
