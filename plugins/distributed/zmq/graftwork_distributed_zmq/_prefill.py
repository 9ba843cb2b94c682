"""The prefill side: it listens, matches claims with its own requests, and offers their bytes."""

import asyncio
import hmac
import socket
from dataclasses import dataclass, field

import msgspec
import zmq
import zmq.asyncio

from graftwork.api import ConfigurationError, Grant, Meeting, Outcome, Setback, TransferContext
from graftwork_distributed_zmq import _messages as wire
from graftwork_distributed_zmq._side import Failure, Side
from graftwork_distributed_zmq._spans import Lease
from graftwork_hardware_host.network import SECRET, first_address

_PING_SECONDS = 0.25
_MAX_MESSAGE_BYTES = 1 << 20
_MAX_DIFFERENCES = 3
_GONE = Setback("error", "The connection to the decode server was lost.")

_Room = tuple[int, int]
"""With the sample."""


@dataclass(eq=False)
class _Claimant:
    peer: bytes
    claim: wire.Claim
    half: "_Half | None" = None

    @property
    def room(self) -> _Room:
        return self.claim.room, self.claim.sample


@dataclass(eq=False)
class _Half:
    request_id: str
    room: _Room
    size: int
    terms: dict[str, str]
    claimant: _Claimant | None = None
    claimed: asyncio.Event = field(default_factory=asyncio.Event)
    task: asyncio.Task[None] | None = None
    lease: Lease | None = None
    is_offered: bool = False
    is_over: bool = False


class PrefillSide(Side):
    def __init__(self, context: TransferContext, name: str, sockets: zmq.asyncio.Context) -> None:
        super().__init__(context, name, sockets)
        self._socket, self.port = self._listen()
        self._decoder: msgspec.msgpack.Decoder[wire.ToPrefill]
        self._decoder = msgspec.msgpack.Decoder(wire.ToPrefill)
        self._peers: dict[bytes, dict[int, _Claimant]] = {}
        """Those that have proved themselves, with their live claims."""
        self._halves: dict[str, _Half] = {}
        self._rooms: dict[_Room, _Half] = {}
        self._unmatched: dict[_Room, _Claimant] = {}
        self._left: dict[_Room, tuple[str, Setback, asyncio.TimerHandle]] = {}
        """The role of a half that ended before the other came, and why it did."""

    def start(self) -> None:
        self.spawn(self._receive())
        self.spawn(self._watch_peers())

    def open(self, request_id: str, meeting: Meeting, size: int, terms: dict[str, str]) -> None:
        half = _Half(request_id, room := (meeting.room, meeting.sample), size, terms)
        self._halves[request_id] = half
        if setback := _in_use(room) if room in self._rooms else self._word_from("decode", room):
            half.is_over = True
            self.events.append(Outcome(request_id, setback))
            return
        self._rooms[room] = half
        half.task = self.spawn(self._prepare(half))
        if claimant := self._unmatched.pop(room, None):
            _match(half, claimant)

    def decline(self, meeting: Meeting, setback: Setback) -> None:
        room = meeting.room, meeting.sample
        if claimant := self._unmatched.get(room):
            self._dismiss(claimant, setback)
        elif room not in self._rooms:
            self._leave_word("prefill", room, setback)

    def send(self, request_id: str, note: bytes) -> None:
        half = self._halves[request_id]
        if half.claimant and half.lease and half.lease.offset is not None:
            half.is_offered = True
            offer = wire.Offer(half.claimant.claim.id, half.lease.offset, note)
            self._tell(half.claimant.peer, offer)

    def release(self, request_id: str, setback: Setback) -> None:
        half = self._halves.pop(request_id)
        self._end(half, setback)
        if half.lease:
            self.spans.end(half.lease)

    async def _prepare(self, half: _Half) -> None:
        try:
            try:
                async with asyncio.timeout(self.context.timeout):
                    await half.claimed.wait()
            except TimeoutError:
                what = f"No decode server asked for bootstrap_room {half.room[0]}"
                raise self.timed_out(what) from None
            assert half.claimant
            _check_agreement(half, half.claimant.claim)
        except Failure as failure:
            self._end(half, failure.setback)
            return
        self._tell(half.claimant.peer, wire.Paired(half.claimant.claim.id))
        half.lease = self.spans.lease(half.size)
        self.events.append(Grant(half.request_id, await half.lease.wait()))

    def _end(self, half: _Half, setback: Setback | None) -> None:
        """Tell core, and the decode half unless that is the cause. The bytes wait for `release`."""
        if half.is_over:
            return
        half.is_over = True
        del self._rooms[half.room]
        self.events.append(Outcome(half.request_id, setback))
        if half.task:
            half.task.cancel()
        if half.claimant:
            self._dismiss(half.claimant, setback)
        elif setback and not half.claimed.is_set():
            self._leave_word("prefill", half.room, setback)

    def _dismiss(self, claimant: _Claimant, setback: Setback | None) -> None:
        self._forget(claimant)
        claim_id = claimant.claim.id
        answer = wire.Cancel(claim_id, setback) if setback else wire.Confirmed(claim_id)
        self._tell(claimant.peer, answer)

    def _forget(self, claimant: _Claimant) -> None:
        del self._peers[claimant.peer][claimant.claim.id]
        if claimant.half:
            claimant.half.claimant = None
        else:
            del self._unmatched[claimant.room]

    def _withdraw(self, claimant: _Claimant, setback: Setback | None) -> None:
        self._forget(claimant)
        if claimant.half:
            self._end(claimant.half, setback or _in_use(claimant.room))
        elif setback:
            self._leave_word("decode", claimant.room, setback)

    def _leave_word(self, role: str, room: _Room, setback: Setback) -> None:
        if not self._word_from("prefill" if role == "decode" else "decode", room):
            expiry = asyncio.get_running_loop().call_later(
                self.context.timeout, self._left.pop, room
            )
            self._left[room] = role, setback, expiry

    def _word_from(self, role: str, room: _Room) -> Setback | None:
        """Word from the asker's own side is of an earlier use of the room, and is dropped."""
        if room not in self._left:
            return None
        author, setback, expiry = self._left.pop(room)
        expiry.cancel()
        return setback if author == role else None

    async def _receive(self) -> None:
        while True:
            peer, protocol, *rest = await self._socket.recv_multipart()
            try:
                if protocol == wire.PROTOCOL and rest:
                    self._handle(peer, wire.read(self._decoder, rest[0]))
                else:
                    self._send(peer, [wire.PROTOCOL])
            except msgspec.DecodeError:
                self._drop(peer)
            await asyncio.sleep(0)  # A message that is already here is taken without giving way.

    def _handle(self, peer: bytes, message: wire.ToPrefill) -> None:
        if isinstance(message, wire.Hello):
            self._greet(peer, message)
        elif (claims := self._peers.get(peer)) is None:
            return
        elif isinstance(message, wire.Claim):
            if message.id not in claims:
                self._claim(_Claimant(peer, message))
        elif isinstance(message, wire.Decline):
            self._hear_decline((message.room, message.sample), message.setback)
        elif claimant := claims.get(message.id):
            if isinstance(message, wire.Withdraw):
                self._withdraw(claimant, message.setback)
            elif (half := claimant.half) and half.is_offered:
                if isinstance(message, wire.Taken):
                    self._end(half, None)
                else:
                    self._send_piece(peer, half, message)

    def _greet(self, peer: bytes, hello: wire.Hello) -> None:
        if hmac.compare_digest(hello.proof, self.trust.proof):
            self._peers.setdefault(peer, {})
            count = 1 if self.context.dp_rank else self.context.dp_size
            address = self.carrier.address if self.carrier else b""
            self._tell(peer, wire.Welcome(self.name, count, address))

    def _claim(self, claimant: _Claimant) -> None:
        room, half = claimant.room, self._rooms.get(claimant.room)
        is_taken = room in self._unmatched or (half and half.claimant)
        if setback := _in_use(room) if is_taken else self._word_from("prefill", room):
            self._tell(claimant.peer, wire.Cancel(claimant.claim.id, setback))
            return
        self._peers[claimant.peer][claimant.claim.id] = claimant
        if half:
            _match(half, claimant)
        else:
            self._unmatched[room] = claimant

    def _hear_decline(self, room: _Room, setback: Setback) -> None:
        half = self._rooms.get(room)
        if half and not half.claimant:
            half.claimed.set()
            self._end(half, setback)
        elif not half and room not in self._unmatched:
            self._leave_word("decode", room, setback)

    def _send_piece(self, peer: bytes, half: _Half, read: wire.Read) -> None:
        assert half.lease
        own = self.context.buffer[half.lease.offset :][: half.size]
        piece = own[read.start : read.start + read.size]
        self._send(peer, [*wire.frames_of(wire.Piece(read.id)), piece.data])

    async def _watch_peers(self) -> None:
        """A ROUTER socket tells of a lost connection only when asked to send on it."""
        while True:
            await asyncio.sleep(_PING_SECONDS)
            for peer in list(self._peers):
                if not self._tell(peer, wire.Ping()):
                    self._drop(peer)

    def _drop(self, peer: bytes) -> None:
        for claimant in list(self._peers.get(peer, {}).values()):
            self._withdraw(claimant, _GONE)
        self._peers.pop(peer, None)

    def _tell(self, peer: bytes, message: wire.ToDecode) -> bool:
        return self._send(peer, [*wire.frames_of(message)])

    def _send(self, peer: bytes, frames: list[bytes | memoryview]) -> bool:
        return wire.send(self._socket, [peer, *frames])

    def _listen(self) -> tuple[zmq.asyncio.Socket, int]:
        host, port = self.context.host, self.context.port + self.context.dp_rank
        if not self.trust.allows(host):
            raise ConfigurationError(
                f"A prefill server on {host} can be reached from other hosts, so it needs a "
                f"secret. Set {SECRET} to the same long random text on every server."
            )
        if self.context.dp_size > 1 and not 0 < self.context.port <= 65536 - self.context.dp_size:
            raise ConfigurationError(
                "Replicas listen on consecutive ports. Set disaggregation_bootstrap_port to the "
                f"first of {self.context.dp_size} free ones."
            )
        try:
            address = first_address(socket.getaddrinfo(host, None))
            router = wire.new_socket(self.sockets, zmq.ROUTER, address)
            router.router_mandatory = True
            router.maxmsgsize = _MAX_MESSAGE_BYTES
            self.trust.guard_server(router)
            router.bind(wire.endpoint(address, port))
        except (OSError, UnicodeError, zmq.ZMQError) as error:
            raise ConfigurationError(
                f"Can't listen for decode servers on {host} port {port}: {error}. Give another "
                "disaggregation_host or disaggregation_bootstrap_port."
            ) from None
        return router, int(router.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])


def _match(half: _Half, claimant: _Claimant) -> None:
    half.claimant, claimant.half = claimant, half
    half.claimed.set()


def _in_use(room: _Room) -> Setback:
    return Setback("invalid", f"bootstrap_room {room[0]} is in use. Give each request its own.")


def _check_agreement(half: _Half, claim: wire.Claim) -> None:
    ours, theirs = half.terms, claim.terms
    differences = [
        f"{name}: {ours.get(name, 'none')} for prefill, {theirs.get(name, 'none')} for decode"
        for name in ours | theirs
        if ours.get(name) != theirs.get(name)
    ]
    if not differences and half.size != claim.size:
        differences = [f"the KV's size: {half.size} bytes for prefill, {claim.size} for decode"]
    if differences:
        raise Failure(
            f"The servers disagree on {'; and on '.join(differences[:_MAX_DIFFERENCES])}. "
            "Start both with the same model and options, and send both the same request."
        )
