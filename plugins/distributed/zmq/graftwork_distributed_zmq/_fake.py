"""A transfer without another server."""

import logging
from collections.abc import Sequence

from graftwork.api import Grant, Half, KVTransfer, Meeting, Outcome, Setback, TransferContext

logger = logging.getLogger("graftwork")


class FakeTransfer(KVTransfer):
    """All requests share the buffer's start: nobody reads what is sent, and zeros are received."""

    def __init__(self, context: TransferContext) -> None:
        super().__init__(context)
        self._events: list[Grant | Outcome] = []
        if context.role == "decode":
            context.buffer.fill(0)
            logger.warning("The fake transfer gives prompts empty KV, so the output is nonsense.")

    def open(self, half: Half) -> None:
        self._events.append(Grant(half.request_id, 0))

    def decline(self, meeting: Meeting, setback: Setback) -> None:
        """Nobody waits."""

    def send(self, request_id: str, note: bytes) -> None:
        self._events.append(Outcome(request_id))

    def release(self, request_id: str, setback: Setback) -> None:
        """Nothing is held."""

    def poll(self) -> Sequence[Grant | Outcome]:
        events, self._events = self._events, []
        return events

    def close(self) -> None:
        """Nothing is open."""
