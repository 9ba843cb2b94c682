"""What a caller says to node 0 first, and what it hears."""

from msgspec import Struct


class JoinAsNode(Struct, tag=True):
    """Answered once all have come. After that, the wire carries the link's messages."""

    rank: int
    count: int


class UseStore(Struct, tag=True):
    """From a rank. After that, the wire carries operations on the table."""


class Answer(Struct):
    refusal: str | None = None
    may_pass: bool = False
    """Whether it is worth calling again."""
