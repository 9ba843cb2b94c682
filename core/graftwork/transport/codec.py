"""Messages as MessagePack. Each frame travels once, beside a payload that holds its index."""

from collections.abc import Iterable
from functools import partial
from typing import Any, Generic, TypeVar

import msgspec

from graftwork.transport.messages import Frame

Received = TypeVar("Received")

# A frame is copied out, since a tensor needs memory that is aligned and writable.
_PACKED = msgspec.msgpack.Decoder(tuple[memoryview, list[bytearray]])


def encode(message: object) -> tuple[bytes, list[Frame]]:
    frames: dict[Frame, int] = {}
    return msgspec.msgpack.encode(message, enc_hook=partial(_index_among, frames)), list(frames)


def pack(message: object) -> bytes:
    """The payload and its frames in one piece, for a carrier whose messages have no parts."""
    payload, frames = encode(message)
    return msgspec.msgpack.encode((payload, [frame.data for frame in frames]))


class Decoder(Generic[Received]):
    def __init__(self, received: Any) -> None:
        frames: dict[int, Frame] = {}
        self._frames = frames
        self._decoder: msgspec.msgpack.Decoder[Received] = msgspec.msgpack.Decoder(
            received, dec_hook=lambda _, index: frames.get(index)
        )

    def decode(self, payload: bytes | memoryview, frames: Iterable[Frame]) -> Received:
        self._frames.update(enumerate(frames))
        try:
            return self._decoder.decode(payload)
        except (UnicodeError, RecursionError) as error:
            raise msgspec.DecodeError(error) from None
        finally:
            self._frames.clear()

    def unpack(self, packed: bytes | bytearray | memoryview) -> Received:
        payload, frames = _PACKED.decode(packed)
        return self.decode(payload, [Frame(memoryview(frame)) for frame in frames])


def _index_among(frames: dict[Frame, int], value: object) -> int:
    if not isinstance(value, Frame):
        raise TypeError(f"A link can't carry a {type(value).__name__}.")
    return frames.setdefault(value, len(frames))
