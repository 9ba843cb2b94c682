"""Orders and verdicts, as MessagePack over the ranks' own group, so that no socket is added."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from graftwork.ranks.collectives import Outbox
from graftwork.ranks.messages import Order

_HEADER = 8
_FIRST_BYTES = 4096
"""Enough for most plans, which then travel in one piece."""
_TEXT_BYTES = 8192
_UNREAD_PIECES = 64


class RankFailure(BaseException):
    """The ranks are out of step for good. Nothing that survives a failed step may catch it."""


@contextmanager
def _reaching() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankFailure(f"A rank can't be reached: {error}") from error


class Channel:
    """Sending doesn't wait for a rank that is busy, as an earlier stage mostly is."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self.rank: int = group.rank()
        self.size: int = group.size()
        self._outboxes = [Outbox(group, rank, _UNREAD_PIECES) for rank in range(self.size)]
        self._decoder: msgspec.msgpack.Decoder[Order] = msgspec.msgpack.Decoder(Order)

    def send(self, order: Order, ranks: Iterable[int] | None = None) -> None:
        """From the leader, to all the others unless it names some."""
        self._send(order, range(1, self.size) if ranks is None else ranks)

    def receive(self) -> Order:
        return self._decoder.decode(self._receive(0))

    def report(self, value: object) -> None:
        """To the leader, which takes each rank's in order."""
        self._send(value, [0])

    def take_report(self, rank: int) -> Any:
        return msgspec.msgpack.decode(self._receive(rank))

    def gather(self, text: str) -> list[str]:
        """Every rank gives its own, and gets them all."""
        rows = self._gather(bytearray(text.encode()[:_TEXT_BYTES]).ljust(_TEXT_BYTES))
        return [row.decode(errors="replace").strip() for row in rows]

    def verdicts(self, refusal: str | None) -> dict[int, str]:
        """Every rank gives its own, and gets all the refusals by rank."""
        return {rank: text for rank, text in enumerate(self.gather(refusal or "")) if text}

    def least(self, values: Sequence[int]) -> list[int]:
        """The smallest that any rank gives for each."""
        if not values:
            return []
        rows = self._gather(bytearray(np.array(values, np.int64).data))
        least: list[int] = np.min([np.frombuffer(row, np.int64) for row in rows], 0).tolist()
        return least

    def _gather(self, own: bytearray) -> list[bytearray]:
        rows = [bytearray(len(own)) for _ in range(self.size)]
        with _reaching():
            self._group.allgather([list(map(_view, rows))], [_view(own)]).wait()
        return rows

    def _send(self, message: object, ranks: Iterable[int]) -> None:
        payload = msgspec.msgpack.encode(message)
        framed = bytearray(len(payload).to_bytes(_HEADER) + payload).ljust(_FIRST_BYTES)
        pieces = [_view(piece) for piece in (framed[:_FIRST_BYTES], framed[_FIRST_BYTES:]) if piece]
        with _reaching():
            for rank in ranks:
                for piece in pieces:
                    self._outboxes[rank].send(piece)

    def _receive(self, rank: int) -> bytearray:
        first = bytearray(_FIRST_BYTES)
        with _reaching():
            self._group.recv([_view(first)], rank, 0).wait()
            end = _HEADER + int.from_bytes(first[:_HEADER])
            if rest := bytearray(max(end - _FIRST_BYTES, 0)):
                self._group.recv([_view(rest)], rank, 0).wait()
        return (first + rest)[_HEADER:end]


def _view(data: bytearray) -> Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)
