"""A spoilt message is refused, and harms no more than its own connection. No socket is opened."""

import asyncio
import io
from contextlib import asynccontextmanager, suppress
from itertools import count
from unittest.mock import Mock

import msgspec
import numpy as np
import pytest

from graftwork.api import Grant, Meeting, Outcome, Setback, TransferContext
from graftwork.transport import commands, messages
from graftwork.transport.codec import Decoder, encode
from graftwork_distributed_nodes.messages import Answer
from graftwork_distributed_nodes.wire import Wire
from graftwork_distributed_zmq import _messages as wire
from graftwork_distributed_zmq._decode import DecodeSide
from graftwork_distributed_zmq._link import Link
from graftwork_distributed_zmq._prefill import PrefillSide
from graftwork_distributed_zmq._side import Failure
from tests.fuzz.mutations import SMALL_VALUES, spoil, spoil_data, trying

VALUES = [*SMALL_VALUES, b"", b"\xff", 2**31, 2**63, -(2**63), "\0", "a" * 300]
DEEP = b"\x81\xa1x" + b"\x91" * 100_000
SIZE = 16
GONE = Setback("abort", "Gone.")


def spoil_packed(rng, payload):
    """MessagePack, with the harm in either the data or its spelling."""
    if rng.random() < 0.02:
        return DEEP
    if rng.random() < 0.4:
        return spoil(rng, payload)
    return msgspec.msgpack.encode(spoil_data(rng, msgspec.msgpack.decode(payload), VALUES))


def spoil_talk(rng, talk):
    """Messages of frames, of which one or two are spoilt, cut short, repeated or left out."""
    talk = list(talk)
    for place in sorted(rng.sample(range(len(talk)), rng.randint(1, 2)), reverse=True):
        protocol, payload, *rest = frames = talk[place]
        talk[place : place + 1] = rng.choice(
            [
                *([[protocol, spoil_packed(rng, payload), *rest]] for _ in range(6)),
                [[spoil(rng, frame) for frame in frames]],
                [frames[:-1]],
                [rng.choice(talk[: place + 1]), frames],
                [],
            ]
        )
    return talk


def test_links_between_processes(rng):
    pixels = messages.Frame(memoryview(b"pixels"))
    image = messages.ImageSpec(start=1, positions=b"", digest=b"d", shape=(2, 3), pixels=pixels)
    spec = messages.RequestSpec(id="a", token_ids=b"1234", max_new_tokens=1, images=(image,))
    progress = messages.Progress("a", [1, 2])
    sound = [
        (messages.ToLoop, messages.Submit([spec, spec], [("a", "b")] * 2)),
        (messages.ToLoop, messages.Call(1, commands.Pause("retract"))),
        (messages.FromLoop, messages.Outputs([progress])),
        (messages.FromLoop, messages.Reply(1, {"a": [1]})),
    ]
    decoders = {kind: Decoder(kind) for kind, _ in sound}
    accepted = 0
    for _ in range(600):
        kind, message = rng.choice(sound)
        payload, frames = encode(message)
        with trying(spoilt := spoil_packed(rng, payload), msgspec.DecodeError):
            _, used = encode(decoders[kind].decode(spoilt, frames))
            assert {*used} <= {*frames}
            accepted += 1
        assert encode(decoders[kind].decode(payload, frames)) == (payload, frames)
    assert accepted > 20


def context(role):
    buffer = np.arange(4 * SIZE, dtype=np.uint8)
    return TransferContext(role=role, buffer=buffer, host="127.0.0.1", port=1, timeout=60)


@asynccontextmanager
async def running(side):
    """Raises if one of the side's tasks has, which would stop its server."""
    task = asyncio.create_task(side.run())
    await settle()
    try:
        yield side
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


async def settle():
    for _ in range(6):
        await asyncio.sleep(0)


class FedPrefill(PrefillSide):
    def _listen(self):
        self.inbox, self.sent = asyncio.Queue(), []
        return Mock(recv_multipart=self.inbox.get), 1

    def _send(self, peer, frames):
        self.sent.append(frames)
        return True

    async def hear(self, peer, room, talk):
        """Does core's part for one request, and gives its last event."""
        self.open(peer, Meeting(host="", port=0, room=room), SIZE, {"a": "b"})
        event = None
        for frames in talk:
            self.inbox.put_nowait([peer.encode(), *frames])
            await settle()
            while self.events:
                if isinstance(event := self.events.popleft(), Grant):
                    self.send(peer, b"note")
        self.release(peer, GONE)
        self.events.clear()
        return event


def claiming(room):
    said = [wire.Hello(b""), wire.Decline(room + 1, 0, GONE)]
    said += [wire.Claim(1, room, 0, SIZE, {"a": "b"}), wire.Read(1, 0, 2 * SIZE), wire.Taken(1)]
    return [wire.frames_of(message) for message in (*said, wire.Withdraw(1, GONE))]


def test_what_a_prefill_server_hears(rng, monkeypatch):
    monkeypatch.delenv("GRAFTWORK_CLUSTER_SECRET", raising=False)

    async def hear(talk):
        async with running(FedPrefill(context("prefill"), "zmq", None)) as side:
            await side.hear("spoilt", 7, talk)
            assert await side.hear("sound", 77777, claiming(77777)) == Outcome("sound")
            pieces = [bytes(frames[2]) for frames in side.sent if len(frames) > 2]
            assert all(piece in bytes(range(SIZE)) for piece in pieces)

    for _ in range(150):
        with trying(talk := spoil_talk(rng, claiming(7))):
            asyncio.run(hear(talk))


def test_what_a_decode_server_hears(rng, monkeypatch):
    monkeypatch.delenv("GRAFTWORK_CLUSTER_SECRET", raising=False)
    said = [wire.Welcome("zmq", 1, b""), wire.Ping(), wire.Paired(0), wire.Offer(0, 0, b"note")]
    sound = [wire.frames_of(message) for message in (*said, wire.Piece(0), wire.Confirmed(0))]
    sound[-2].append(bytes(SIZE))

    async def hear(talk):
        links = []

        def run(link):
            links.append(link)
            assert len(links) <= 256
            return asyncio.Event().wait()

        monkeypatch.setattr(Link, "run", run)
        monkeypatch.setattr(Link, "_write", Mock())
        async with running(DecodeSide(context("decode"), "zmq", None)) as side:
            side.open("a", Meeting(host="127.0.0.1", port=1, room=7), SIZE, {})
            await settle()
            with suppress(Failure, msgspec.DecodeError):  # Either ends the link.
                for frames in talk:
                    links[0]._take(list(map(memoryview, frames)))
                    assert not links[0].welcome or links[0].welcome.num_replicas <= 256
                    await settle()
            side.release("a", GONE)
        assert bytes(side.context.buffer[SIZE:]) == bytes(range(SIZE, 4 * SIZE))
        return list(side.events)

    assert asyncio.run(hear(sound)) == [Grant("a", 0, b"note")]
    for _ in range(150):
        with trying(talk := spoil_talk(rng, sound)):
            assert len(asyncio.run(hear(talk))) <= 1


@pytest.mark.parametrize("is_caller", [False, True])
def test_a_node_s_handshake(rng, is_caller):
    greeting = b"graftwork nodes 1" + (b"!" if is_caller else b"?") + bytes(32) + b"+" + bytes(32)
    for _ in range(100):
        connection = Mock(recv=io.BytesIO(heard := spoil(rng, greeting)).read)
        with trying(heard), pytest.raises(ConnectionError):
            Wire(connection, b"secret", is_caller=is_caller)
        connection.close.assert_called_once()


def test_a_node_s_messages(rng, monkeypatch):
    monkeypatch.setattr(Wire, "_shake_hands", lambda wire, *_: setattr(wire, "_key", b"key"))
    sound, accepted = Answer("busy", "Another node has that rank."), 0
    stream = Mock()
    sender = Wire(stream, b"", is_caller=True)
    receiver = Wire(stream, b"", is_caller=False)
    for _ in range(300):
        sender._sent, receiver._received = count(), count()
        is_altered = rng.random() < 0.5
        payload = msgspec.msgpack.encode(sound)
        sender.send(msgspec.Raw(payload if is_altered else spoil_packed(rng, payload)))
        [sent] = stream.sendall.call_args.args
        stream.recv = io.BytesIO(heard := spoil(rng, sent) if is_altered else sent).read
        with trying(heard, ConnectionError):
            assert receiver.receive(Answer) == sound or not is_altered
            accepted += 1
    assert accepted
