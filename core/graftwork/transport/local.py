"""A link between two threads."""

import queue
from contextlib import suppress
from typing import Generic, TypeVar

from graftwork.transport.messages import FromLoop, ToLoop

Sent = TypeVar("Sent")
Received = TypeVar("Received")


class LocalLink(Generic[Sent, Received]):
    """Messages are handed over, not copied: the sender must not change one afterwards."""

    def __init__(self, outbox: queue.SimpleQueue[Sent], inbox: queue.SimpleQueue[Received]) -> None:
        self._outbox = outbox
        self._inbox = inbox

    def send(self, message: Sent) -> None:
        self._outbox.put(message)

    def receive(self, timeout: float | None) -> list[Received]:
        messages = []
        with suppress(queue.Empty):
            messages.append(self._inbox.get(timeout=timeout))
            messages.extend(self._inbox.get_nowait() for _ in range(self._inbox.qsize()))
        return messages

    def close(self) -> None:
        """Queues hold nothing that needs releasing."""


def local_links() -> tuple[LocalLink[ToLoop, FromLoop], LocalLink[FromLoop, ToLoop]]:
    """The front end's end and the loop's."""
    down: queue.SimpleQueue[ToLoop] = queue.SimpleQueue()
    up: queue.SimpleQueue[FromLoop] = queue.SimpleQueue()
    return LocalLink(down, up), LocalLink(up, down)
