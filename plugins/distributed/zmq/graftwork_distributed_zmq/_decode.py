"""The decode side: it claims each request's bytes, and reads them once it has room."""

import asyncio
import itertools
from dataclasses import dataclass, field
from typing import TypeVar

import zmq.asyncio

from graftwork.api import Grant, Meeting, Outcome, Setback, TransferContext
from graftwork_distributed_zmq import _messages as wire
from graftwork_distributed_zmq._link import Link, Mail
from graftwork_distributed_zmq._side import Failure, Side
from graftwork_distributed_zmq._spans import Lease

_PIECE_BYTES = 8 << 20
_PIECES_IN_FLIGHT = 4

A = TypeVar("A", bound=wire.Answer)


@dataclass(eq=False)
class _Half:
    request_id: str
    meeting: Meeting
    claim: wire.Claim
    inbox: asyncio.Queue[Mail] = field(default_factory=asyncio.Queue)
    links: list[Link] | None = None
    """Those on which its claim stands. None until it has been made."""
    task: asyncio.Task[None] | None = None
    lease: Lease | None = None
    carrying: asyncio.Task[None] | None = None


class DecodeSide(Side):
    def __init__(self, context: TransferContext, name: str, sockets: zmq.asyncio.Context) -> None:
        super().__init__(context, name, sockets)
        self._halves: dict[str, _Half] = {}
        self._ids = itertools.count()
        self._links: dict[tuple[str, int], Link] = {}
        self._num_replicas: dict[tuple[str, int], int] = {}
        """Remembered, so that the others can be reached when the first is lost."""

    def open(self, request_id: str, meeting: Meeting, size: int, terms: dict[str, str]) -> None:
        claim = wire.Claim(next(self._ids), meeting.room, meeting.sample, size, terms)
        half = self._halves[request_id] = _Half(request_id, meeting, claim)
        half.task = self.spawn(self._fetch(half))

    def decline(self, meeting: Meeting, setback: Setback) -> None:
        self.spawn(self._decline(meeting, setback))

    def release(self, request_id: str, setback: Setback) -> None:
        half = self._halves.pop(request_id)
        assert half.task
        half.task.cancel()
        self._withdraw(half, setback)
        if (lease := half.lease) and half.carrying:
            half.carrying.add_done_callback(lambda _: self.spans.end(lease))
        elif lease:
            self.spans.end(lease)

    async def _decline(self, meeting: Meeting, setback: Setback) -> None:
        for link in await self._reach(meeting):
            link.send(wire.Decline(meeting.room, meeting.sample, setback))

    async def _fetch(self, half: _Half) -> None:
        late = f"The prefill server got no request with bootstrap_room {half.meeting.room}"
        try:
            try:
                async with asyncio.timeout(self.context.timeout):
                    link = await self._pair(half)
                late = "The prompt's KV didn't get from the prefill server to the decode server"
                async with asyncio.timeout(self.context.timeout):
                    self.events.append(await self._receive(half, link))
            except TimeoutError:
                raise self.timed_out(late) from None
        except Failure as failure:
            self._withdraw(half, failure.setback)
            self.events.append(Outcome(half.request_id, failure.setback))

    async def _pair(self, half: _Half) -> Link:
        """Any replica may have the request, so it asks them all."""
        links = await self._reach(half.meeting)
        half.links = []
        for link in links:
            if not link.loss:
                half.links.append(link)
                link.inboxes[half.claim.id] = half.inbox
                link.send(half.claim)
        if not half.links:
            raise Failure(links[0].loss or "")
        _, mail = await self._expect(half, wire.Paired)
        for other in [link for link in half.links if link is not mail.link]:
            other.send(wire.Withdraw(half.claim.id, None))
            _detach(half, other)
        assert mail.link.welcome
        if (theirs := mail.link.welcome.transfer) != self.name:
            raise Failure(
                f"The servers disagree on disaggregation_transfer_backend: {theirs} for prefill, "
                f"{self.name} for decode. Give both the same."
            )
        return mail.link

    async def _receive(self, half: _Half, link: Link) -> Grant:
        offer, _ = await self._expect(half, wire.Offer)
        half.lease = self.spans.lease(half.claim.size)
        offset = await half.lease.wait()
        if half.claim.size and self.carrier:
            half.carrying = self.spawn(self._carry(half, link, offer.offset, offset))
        else:
            async with link.reading:
                await self._read(half, link, offset)
            link.send(wire.Taken(half.claim.id))
        await self._expect(half, wire.Confirmed)
        _detach(half, link)
        return Grant(half.request_id, offset, offer.note)

    async def _read(self, half: _Half, link: Link, offset: int) -> None:
        own = self.context.buffer[offset : offset + half.claim.size]
        starts = range(0, len(own), _PIECE_BYTES)
        reads = (wire.Read(half.claim.id, start, _PIECE_BYTES) for start in starts)
        for read in itertools.islice(reads, _PIECES_IN_FLIGHT):
            link.send(read)
        for start in starts:
            _, mail = await self._expect(half, wire.Piece)
            if following := next(reads, None):
                link.send(following)
            target = own[start : start + _PIECE_BYTES]
            if mail.data is None or len(mail.data) != len(target):
                raise Failure("The prefill server has sent a piece of the wrong size.")
            target[:] = mail.data

    async def _carry(self, half: _Half, link: Link, source: int, target: int) -> None:
        """A task of its own, since another library's read can't be called off."""
        assert self.carrier
        assert link.welcome
        try:
            async with link.reading:
                if link in (half.links or ()) and not link.loss:
                    await self.carrier.read(link.welcome.address, source, target, half.claim.size)
        except OSError as error:
            setback = Setback("error", f"The {self.name} transfer has failed: {error}")
            link.send(wire.Withdraw(half.claim.id, setback))
            half.inbox.put_nowait(Mail(link, wire.Cancel(half.claim.id, setback)))
        else:
            link.send(wire.Taken(half.claim.id))

    async def _expect(self, half: _Half, kind: type[A]) -> tuple[A, Mail]:
        while True:
            mail = await half.inbox.get()
            if mail.link not in (half.links or ()):
                continue
            if isinstance(mail.answer, kind):
                return mail.answer, mail
            if mail.answer is not None and not isinstance(mail.answer, wire.Cancel):
                raise Failure("The prefill server has answered out of turn.")
            _detach(half, mail.link)
            if mail.answer:
                raise Failure(mail.answer.setback)
            if not half.links:
                raise Failure(mail.link.loss or "")

    def _withdraw(self, half: _Half, setback: Setback) -> None:
        if half.links is None:
            half.links = []
            self.decline(half.meeting, setback)
        for link in list(half.links):
            link.send(wire.Withdraw(half.claim.id, setback))
            _detach(half, link)

    async def _reach(self, meeting: Meeting) -> list[Link]:
        """A link to each replica. Some may be lost already."""
        host, port = server = meeting.host, meeting.port
        first = self._link(host, port)
        await first.settled.wait()
        if first.welcome:
            self._num_replicas[server] = first.welcome.num_replicas
        others = range(port + 1, port + self._num_replicas.get(server, 1))
        return [first, *(self._link(host, other) for other in others)]

    def _link(self, host: str, port: int) -> Link:
        if not (link := self._links.get((host, port))):
            link = self._links[host, port] = Link(self, host, port)
            self.spawn(self._keep(link, (host, port)))
        return link

    async def _keep(self, link: Link, key: tuple[str, int]) -> None:
        await link.run()
        del self._links[key]
        if self.carrier and link.welcome:
            async with link.reading:
                self.carrier.forget(link.welcome.address)


def _detach(half: _Half, link: Link) -> None:
    assert half.links
    half.links.remove(link)
    del link.inboxes[half.claim.id]
