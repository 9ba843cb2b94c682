"""Orders and verdicts, as MessagePack over the ranks' own group, so that no socket is added."""

import hmac
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graftwork.api import Rendezvous
from graftwork.ranks.collectives import SIGNATURE_BYTES, Outbox, host_group, section, signature
from graftwork.ranks.messages import Order
from graftwork.transport.codec import Decoder, pack

_HEADER = 8
_FIRST_BYTES = 4096
"""Enough for most plans, which then travel in one piece."""
_TEXT_BYTES = 8192
_UNREAD_PIECES = 64
_BULK_TAG = 1
"""Keeps tensors out of the line of orders and reports."""


class RankFailure(BaseException):
    """The ranks are out of step for good. Nothing that survives a failed step may catch it."""


class AlteredMessage(RankFailure):
    pass


@contextmanager
def _reaching() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankFailure(f"A rank can't be reached: {error}") from error


class _Signer:
    """A signature covers a message's way and its number, so none can be repeated or redirected."""

    def __init__(self, key: bytes, rank: int) -> None:
        self._key = key
        self._rank = rank
        self._sent, self._received = Counter[int | None](), Counter[tuple[int, int | None]]()

    def sign(self, payload: bytes | bytearray, receiver: int | None) -> bytearray:
        """A receiver of None is everyone."""
        self._sent[receiver] += 1
        mark = signature(self._key, self._rank, receiver, self._sent[receiver], payload)
        return bytearray(mark + payload)

    def check(self, signed: bytearray, sender: int, receiver: int | None) -> bytearray:
        self._received[way := (sender, receiver)] += 1
        mark, payload = signed[:SIGNATURE_BYTES], signed[SIGNATURE_BYTES:]
        if not hmac.compare_digest(mark, signature(self._key, *way, self._received[way], payload)):
            raise AlteredMessage("A message between two nodes' ranks was altered on its way.")
        return payload


class Channel:
    """Sending doesn't wait for a rank that is busy, as an earlier stage mostly is."""

    def __init__(self, rendezvous: Rendezvous, rank: int, size: int, name: str) -> None:
        """Waits for the others."""
        self._group = group = host_group(rendezvous, rank, size, name)
        self.rank, self.size = rank, size
        self._signer = _Signer(section(rendezvous, name).key, rank) if rendezvous.key else None
        self._outboxes = [Outbox(group, peer, _UNREAD_PIECES) for peer in range(size)]
        self._orders, self._reports = Decoder[Order](Order), Decoder[Any](Any)

    def send(self, order: Order, ranks: Iterable[int] | None = None) -> None:
        """From the leader, to all the others unless it names some."""
        self._send(order, range(1, self.size) if ranks is None else ranks)

    def receive(self) -> Order:
        return self._orders.unpack(self._receive(0))

    def report(self, value: object) -> None:
        """To the leader, which takes each rank's in order."""
        self._send(value, [0])

    def take_report(self, rank: int) -> Any:
        return self._reports.unpack(self._receive(rank))

    def carry(self, tensors: Iterable[tuple[Tensor, int]], *, sends: bool) -> Callable[[], None]:
        """Starts sending or receiving each host tensor, with its rank. Gives what waits for all."""
        start = self._group.send if sends else self._group.recv
        with _reaching():
            works = [(start([tensor], rank, _BULK_TAG), tensor) for tensor, rank in tensors]

        def wait() -> None:
            with _reaching():
                for work, _ in works:
                    work.wait()

        return wait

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
        if signer := self._signer:
            own = signer.sign(own, None)
        rows = [bytearray(len(own)) for _ in range(self.size)]
        with _reaching():
            self._group.allgather([list(map(_view, rows))], [_view(own)]).wait()
        return [signer.check(row, rank, None) for rank, row in enumerate(rows)] if signer else rows

    def _send(self, message: object, ranks: Iterable[int]) -> None:
        payload = pack(message)
        pieces = [] if self._signer else _pieces(payload)
        with _reaching():
            for rank in ranks:
                if self._signer:
                    pieces = _pieces(self._signer.sign(payload, rank))
                for piece in pieces:
                    self._outboxes[rank].send(piece)

    def _receive(self, rank: int) -> bytearray:
        first = bytearray(_FIRST_BYTES)
        with _reaching():
            self._group.recv([_view(first)], rank, 0).wait()
            end = _HEADER + int.from_bytes(first[:_HEADER])
            if rest := bytearray(max(end - _FIRST_BYTES, 0)):
                self._group.recv([_view(rest)], rank, 0).wait()
        message = (first + rest)[_HEADER:end]
        return self._signer.check(message, rank, self.rank) if self._signer else message


def _pieces(payload: bytes | bytearray) -> list[Tensor]:
    framed = bytearray(len(payload).to_bytes(_HEADER) + payload).ljust(_FIRST_BYTES)
    return [_view(piece) for piece in (framed[:_FIRST_BYTES], framed[_FIRST_BYTES:]) if piece]


def _view(data: bytearray) -> Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)
