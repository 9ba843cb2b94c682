"""A decode server's connection to one replica of a prefill server."""

import asyncio
from dataclasses import dataclass

import msgspec
import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from graftwork.api import Setback
from graftwork_distributed_zmq import _messages as wire
from graftwork_distributed_zmq._side import Failure, Side
from graftwork_hardware_host.network import SECRET, first_address

_UNREACHABLE = zmq.EVENT_CONNECT_RETRIED | zmq.EVENT_CLOSED
_BROKEN = (
    zmq.EVENT_DISCONNECTED
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)


@dataclass(frozen=True)
class Mail:
    link: "Link"
    answer: wire.Answer | None
    """None once the link is lost."""
    data: memoryview | None = None


class Link:
    """It never reconnects, as the other end forgets a lost connection's claims."""

    def __init__(self, side: Side, host: str, port: int) -> None:
        self._side = side
        self._host, self._port = host, port
        self._name = f"prefill server at {host} port {port}"
        self._socket: zmq.asyncio.Socket | None = None
        self._decoder: msgspec.msgpack.Decoder[wire.ToDecode]
        self._decoder = msgspec.msgpack.Decoder(wire.ToDecode)
        self._unsent: list[wire.ToPrefill] = []
        self.inboxes: dict[int, asyncio.Queue[Mail]] = {}
        """By claim."""
        self.reading = asyncio.Lock()
        """One parcel at a time, so that the first is complete early."""
        self.settled = asyncio.Event()
        """Set once it has a `welcome` or a `loss`."""
        self.welcome: wire.Welcome | None = None
        self.loss: Setback | None = None

    def send(self, message: wire.ToPrefill) -> None:
        if self.loss:
            return
        if self.welcome:
            self._write(message)
        else:
            self._unsent.append(message)

    async def run(self) -> None:
        """Until it is lost."""
        try:
            async with asyncio.timeout(wire.SILENCE_SECONDS) as patience:
                address = await self._resolve()
                socket = self._socket = wire.new_socket(self._side.sockets, zmq.DEALER, address)
                with socket, socket.get_monitor_socket(_UNREACHABLE | _BROKEN) as monitor:
                    self._side.trust.guard_client(socket)
                    try:
                        socket.connect(wire.endpoint(address, self._port))
                        self._write(wire.Hello(self._side.trust.proof))
                        await self._listen(socket, monitor, patience)
                    finally:
                        socket.disable_monitor()
        except Failure as failure:
            self.loss = failure.setback
        except TimeoutError:
            self.loss = self._no_answer().setback
        except (OSError, UnicodeError, zmq.ZMQError, msgspec.DecodeError) as error:
            self.loss = Setback("error", f"The link to the {self._name} has failed: {error}.")
        self.settled.set()
        for inbox in self.inboxes.values():
            inbox.put_nowait(Mail(self, None))

    async def _resolve(self) -> str:
        if not self._side.trust.allows(self._host):
            message = f"bootstrap_host must be a loopback address, as {SECRET} is not set here."
            raise Failure(Setback("invalid", message))
        loop = asyncio.get_running_loop()
        return first_address(await loop.getaddrinfo(self._host.strip("[]"), None))

    async def _listen(
        self, socket: zmq.asyncio.Socket, monitor: zmq.asyncio.Socket, patience: asyncio.Timeout
    ) -> None:
        poller = zmq.asyncio.Poller()
        poller.register(socket, zmq.POLLIN)
        poller.register(monitor, zmq.POLLIN)
        while True:
            # Its last words come before the news that it has gone.
            while socket in dict(await poller.poll()):
                self._take([frame.buffer for frame in await socket.recv_multipart(copy=False)])
                if self.welcome and patience.when():
                    patience.reschedule(None)
            event = parse_monitor_message(await monitor.recv_multipart())["event"]
            if self.welcome:
                raise Failure(f"The connection to the {self._name} was lost.")
            if event & _UNREACHABLE:
                raise Failure(f"There is no {self._name}. Check bootstrap_host and bootstrap_port.")
            raise self._no_answer()

    def _take(self, frames: list[memoryview]) -> None:
        if frames[0] != wire.PROTOCOL or len(frames) < 2:
            theirs = bytes(frames[0][:40]).decode(errors="replace")
            raise Failure(
                f"The servers disagree on the protocol version: {theirs!r} for prefill, "
                f"{wire.PROTOCOL.decode()!r} for decode. Run one version of Graftwork on both."
            )
        message = wire.read(self._decoder, frames[1])
        if isinstance(message, wire.Welcome):
            self._accept(message)
        elif not isinstance(message, wire.Ping) and (inbox := self.inboxes.get(message.id)):
            inbox.put_nowait(Mail(self, message, frames[2] if len(frames) > 2 else None))

    def _accept(self, welcome: wire.Welcome) -> None:
        self.welcome = welcome
        self.settled.set()
        while self._unsent:
            self._write(self._unsent.pop(0))

    def _write(self, message: wire.ToPrefill) -> None:
        assert self._socket
        # If it can't be queued, the connection is lost, and the monitor says so.
        wire.send(self._socket, wire.frames_of(message))

    def _no_answer(self) -> Failure:
        return Failure(
            f"The {self._name} doesn't answer. Check that this is its bootstrap port, and that "
            f"{SECRET} is the same on both servers."
        )
