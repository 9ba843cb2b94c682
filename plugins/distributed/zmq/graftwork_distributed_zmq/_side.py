"""What the prefill side and the decode side have in common."""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Coroutine
from typing import Any

import zmq.asyncio

from graftwork.api import Grant, Meeting, Outcome, Setback, TransferContext
from graftwork_distributed_zmq._spans import Spans
from graftwork_distributed_zmq._trust import Trust
from graftwork_distributed_zmq.carrier import Carrier


class Failure(Exception):
    def __init__(self, setback: Setback | str) -> None:
        self.setback = Setback("error", setback) if isinstance(setback, str) else setback


class Side(ABC):
    """Once built, it is used on its event loop alone. Its methods are those of `KVTransfer`."""

    port: int | None = None

    def __init__(self, context: TransferContext, name: str, sockets: zmq.asyncio.Context) -> None:
        self.context = context
        self.name = name
        self.sockets = sockets
        self.carrier: Carrier | None = None
        self.trust = Trust()
        self.spans = Spans(len(context.buffer))
        self.events: deque[Grant | Outcome] = deque()
        self._tasks = asyncio.TaskGroup()

    async def run(self) -> None:
        """Until it is cancelled, or one of its tasks has a bug."""
        async with self._tasks:
            self.start()
            await asyncio.Future()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        return self._tasks.create_task(work)

    def start(self) -> None:  # noqa: B027
        """Spawn what runs all the time."""

    def timed_out(self, what: str) -> Failure:
        return Failure(f"{what} within disaggregation_timeout ({self.context.timeout:g} s).")

    @abstractmethod
    def open(self, request_id: str, meeting: Meeting, size: int, terms: dict[str, str]) -> None: ...

    @abstractmethod
    def decline(self, meeting: Meeting, setback: Setback) -> None: ...

    @abstractmethod
    def release(self, request_id: str, setback: Setback) -> None: ...
