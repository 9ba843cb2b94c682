"""One end of a two-way channel."""

from typing import Protocol, TypeVar

Sent = TypeVar("Sent", contravariant=True)
Received = TypeVar("Received")


class Link(Protocol[Sent, Received]):
    def send(self, message: Sent) -> None:
        """Queue a message without blocking. Safe from any thread."""

    def receive(self, timeout: float | None) -> list[Received]:
        """All that has arrived, waiting up to `timeout` seconds (None: for ever) for the first."""

    def close(self) -> None: ...
