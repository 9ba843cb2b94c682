"""Orders and verdicts, as MessagePack over the ranks' own group, so that no socket is added."""

from typing import Any

import msgspec
import numpy as np
import torch

from graftwork.ranks.collectives import gather
from graftwork.ranks.messages import Order

_HEADER = 8
_FIRST_BYTES = 4096
"""Enough for most plans, which then take one broadcast."""
_VERDICT_BYTES = 8192


class RankFailure(BaseException):
    """The ranks are out of step for good. Nothing that survives a failed step may catch it."""


class Channel:
    def __init__(self, group: Any) -> None:
        self._group = group
        self._decoder: msgspec.msgpack.Decoder[Order] = msgspec.msgpack.Decoder(Order)

    def send(self, order: Order) -> None:
        payload = msgspec.msgpack.encode(order)
        framed = bytearray(len(payload).to_bytes(_HEADER) + payload).ljust(_FIRST_BYTES)
        data = torch.from_numpy(np.frombuffer(framed, np.uint8))
        self._broadcast(data[:_FIRST_BYTES])
        self._broadcast(data[_FIRST_BYTES:])

    def receive(self) -> Order:
        first = self._broadcast(torch.empty(_FIRST_BYTES, dtype=torch.uint8))
        end = _HEADER + int.from_bytes(first[:_HEADER])
        rest = self._broadcast(torch.empty(max(end - _FIRST_BYTES, 0), dtype=torch.uint8))
        return self._decoder.decode((first + rest)[_HEADER:end])

    def verdicts(self, refusal: str | None) -> dict[int, str]:
        """Every rank gives its own, and gets all the refusals by rank."""
        text = bytearray((refusal or "").encode()[:_VERDICT_BYTES]).ljust(_VERDICT_BYTES)
        try:
            parts = gather(self._group, torch.from_numpy(np.frombuffer(text, np.uint8)))
        except RuntimeError as error:
            raise RankFailure(f"A rank can't be reached: {error}") from error
        texts = (part.numpy().tobytes().decode(errors="replace").strip() for part in parts)
        return {rank: text for rank, text in enumerate(texts) if text}

    def _broadcast(self, data: torch.Tensor) -> bytes:
        try:
            if len(data):
                self._group.broadcast(data, 0).wait()
        except RuntimeError as error:
            raise RankFailure(f"A rank can't be reached: {error}") from error
        return data.numpy().tobytes()
