"""What a decode server and a prefill server say to each other.

A message is the frames `PROTOCOL` and MessagePack, and for a `Piece` its bytes. In order:

    decode   Hello            Claim                  (Read ...)       Taken
    prefill         Welcome          Paired  Offer        (Piece ...)        Confirmed

An `id` is the decode server's name for one claim.
"""

from asyncio import Future
from collections.abc import Sequence
from hashlib import sha256
from typing import Annotated, TypeVar, cast

import msgspec
import zmq
import zmq.asyncio
from msgspec import Meta, Struct

from graftwork.api import Setback
from graftwork_hardware_host.network import bracketed

PROTOCOL = b"graftwork-kv 1"
"""Any other is answered with this frame alone. It covers a parcel's layout and its note."""
SILENCE_SECONDS = 10
"""After so long without a sign of life, the other server counts as gone."""

_MAX_TERM_LENGTH = 100

M = TypeVar("M")


class _Message(Struct, tag=True):
    pass


class Hello(_Message):
    proof: bytes


class Welcome(_Message):
    transfer: str
    num_replicas: Annotated[int, Meta(ge=1, le=256)]
    """They listen on this port and the following ones."""
    address: bytes
    """That of its `Carrier`."""


class Ping(_Message):
    """Sent only to find out whether the connection is still there."""


class Claim(_Message):
    id: int
    room: int
    sample: int
    size: int
    terms: dict[str, str]


class Decline(_Message):
    room: int
    sample: int
    setback: Setback


class Withdraw(_Message):
    id: int
    setback: Setback | None
    """None if another replica has the request."""


class Read(_Message):
    id: int
    start: int
    size: int


class Taken(_Message):
    id: int


class Paired(_Message):
    id: int


class Offer(_Message):
    id: int
    offset: int
    note: bytes


class Piece(_Message):
    id: int


class Confirmed(_Message):
    """The offer stood until it was taken, so nothing has overwritten what was read."""

    id: int


class Cancel(_Message):
    id: int
    setback: Setback


ToPrefill = Hello | Claim | Decline | Withdraw | Read | Taken
Answer = Paired | Offer | Piece | Confirmed | Cancel
ToDecode = Welcome | Ping | Answer


def frames_of(message: ToPrefill | ToDecode) -> list[bytes]:
    return [PROTOCOL, msgspec.msgpack.encode(message)]


def read(decoder: msgspec.msgpack.Decoder[M], payload: bytes | memoryview) -> M:
    """Raises nothing but `msgspec.DecodeError`."""
    try:
        return decoder.decode(payload)
    except (UnicodeError, RecursionError) as error:
        raise msgspec.DecodeError(error) from None


def new_socket(context: zmq.asyncio.Context, kind: int, address: str) -> zmq.asyncio.Socket:
    """Sending never blocks, and ZeroMQ's own thread keeps watch, however busy Python is."""
    socket = context.socket(kind)
    socket.ipv6 = ":" in address
    socket.sndhwm = socket.rcvhwm = 0
    socket.linger = 100
    socket.heartbeat_ivl = 1000
    socket.heartbeat_timeout = SILENCE_SECONDS * 1000
    return socket


def send(socket: zmq.asyncio.Socket, frames: Sequence[bytes | memoryview]) -> bool:
    """Whether there is a connection on which they could be queued."""
    done = cast("Future[object]", socket.send_multipart(frames, zmq.DONTWAIT, copy=False))
    return done.exception() is None


def endpoint(address: str, port: int) -> str:
    return f"tcp://{bracketed(address)}:{port}"


def abridged(term: str) -> str:
    if len(term) <= _MAX_TERM_LENGTH:
        return term
    return f"{term[:60]}... (hash {sha256(term.encode()).hexdigest()[:32]})"
