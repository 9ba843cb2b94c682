"""Carries the messages of replicas on other nodes, over a launcher's link."""

import math
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import msgspec

from graftwork.api import EngineError, NodeLink
from graftwork.transport.codec import Decoder, pack
from graftwork.transport.messages import Timings

_MAX_DRIFT = 1e-4
"""Seconds that one machine's clock may lose on another's in a second."""


class _Letter(msgspec.Struct, array_like=True):
    dp_rank: int
    sent_at: float
    packed: memoryview


class Post:
    def __init__(self, link: NodeLink, received: Any) -> None:
        self.link = link
        self._decoder = Decoder[Any](received)
        self._lags: dict[int, tuple[float, float]] = {}
        """How far each node's clock is behind this one's, and as of when."""

    def send(self, node: int, dp_rank: int, message: object) -> None:
        letter = _Letter(dp_rank, time.monotonic(), memoryview(pack(message)))
        self.link.send(node, msgspec.msgpack.encode(letter))

    def receive(self) -> Iterator[tuple[int, int | None, Any]]:
        """What has come, with its node and replica. A node's loss is an error of no replica."""
        for node, data in list(iter(partial(self.link.receive, 0), None)):
            if isinstance(data, EngineError):
                yield node, None, data
                continue
            letter = msgspec.msgpack.decode(data, type=_Letter)
            message = self._decoder.unpack(letter.packed)
            lag = self._lag(node, letter.sent_at)
            for timing in message.timings if isinstance(message, Timings) else ():
                timing.start += lag
                timing.end += lag
            yield node, letter.dp_rank, message

    def _lag(self, node: int, sent_at: float) -> float:
        """Each letter gives the lag plus its time on the way, so the least is nearest the truth."""
        now = time.monotonic()
        known, since = self._lags.get(node, (math.inf, now))
        lag = min(known + (now - since) * _MAX_DRIFT, now - sent_at)
        self._lags[node] = lag, now
        return lag
