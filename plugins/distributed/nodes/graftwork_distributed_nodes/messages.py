"""What a caller says to node 0 first, and what it hears."""

from typing import Literal

from msgspec import Struct


class JoinAsNode(Struct, tag=True):
    """Answered once all have come. After that, the wire carries the link's messages."""

    rank: int
    count: int


class UseStore(Struct, tag=True):
    """From a rank. After that, the wire carries operations on the table."""


class Answer(Struct):
    outcome: Literal["met", "mistaken", "busy", "timed out"]
    """Only after `busy` is it worth calling again."""
    reason: str = ""
