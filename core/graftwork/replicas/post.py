"""Carries the messages of replicas on other nodes, over a launcher's link."""

import math
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import msgspec

from graftwork.api import EngineError, NodeLink
from graftwork.transport.messages import Frame, Timings
from graftwork.transport.sockets import index_among

_MAX_DRIFT = 1e-4
"""Seconds that one machine's clock may lose on another's in a second."""


class _Letter(msgspec.Struct, array_like=True):
    dp_rank: int
    sent_at: float
    payload: bytes
    frames: list[memoryview]


class Post:
    def __init__(self, link: NodeLink, received: Any) -> None:
        self.link = link
        self._frames: list[Frame] = []
        self._decoder = msgspec.msgpack.Decoder(received, dec_hook=lambda _, i: self._frames[i])
        self._lags: dict[int, tuple[float, float]] = {}
        """How far each node's clock is behind this one's, and as of when."""

    def send(self, node: int, dp_rank: int, message: object) -> None:
        frames: dict[Frame, int] = {}
        payload = msgspec.msgpack.encode(message, enc_hook=partial(index_among, frames))
        letter = _Letter(dp_rank, time.monotonic(), payload, [frame.data for frame in frames])
        self.link.send(node, msgspec.msgpack.encode(letter))

    def receive(self) -> Iterator[tuple[int, int | None, Any]]:
        """What has come, with its node and replica. A node's loss is an error of no replica."""
        for node, data in list(iter(partial(self.link.receive, 0), None)):
            if isinstance(data, EngineError):
                yield node, None, data
                continue
            letter = msgspec.msgpack.decode(data, type=_Letter)
            self._frames = [Frame(frame) for frame in letter.frames]
            message, self._frames = self._decoder.decode(letter.payload), []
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
