"""Lets several front ends share a step loop, which still sees one link."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from graftwork.transport.commands import CloseSeat, Command, OpenSeat, Update, UpdateFromDisk
from graftwork.transport.messages import (
    Abort,
    AbortNamed,
    Call,
    FromLoop,
    Outputs,
    Place,
    Placed,
    Progress,
    Ready,
    ReplicaChanged,
    Reply,
    Stop,
    Submit,
    Timing,
    Timings,
    ToLoop,
    WeightsChanged,
)
from graftwork.transport.sockets import OWNER, SocketLink, loop_address, loop_link, wait_for_any

Item = TypeVar("Item", Progress, Timing, Place)


class _Origin(NamedTuple):
    seat: int
    names: tuple[str, str]


class Switchboard:
    """Each front end has a seat. The owner's comes first, and only it can stop the loop.

    It belongs to the loop's thread, but any may send `Failed`.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._links = {OWNER: loop_link(directory, OWNER)}
        self._seats = itertools.count(OWNER + 1)
        self._requests: dict[str, _Origin] = {}
        """Empty until the loop is shared. A request that it lacks is the owner's."""
        self._calls: dict[int, tuple[int, Call]] = {}
        self._call_ids = itertools.count()
        self._ready: Ready | None = None
        self._weights = WeightsChanged()
        self._replicas: dict[int, ReplicaChanged] = {}

    @property
    def links(self) -> Iterable[SocketLink[FromLoop, ToLoop]]:
        """To wait on, together with others."""
        return self._links.values()

    def receive(self, timeout: float | None) -> list[ToLoop]:
        if len(self._links) > 1:
            if not wait_for_any(self._links.values(), timeout):
                return []
            timeout = 0
        messages: list[ToLoop] = []
        for seat in tuple(self._links):
            for message in self._links[seat].receive(timeout) if seat in self._links else ():
                if passed := self._take(seat, message):
                    messages.append(passed)
        return messages

    def send(self, message: FromLoop) -> None:
        match message:
            case Outputs() | Timings() if not self._requests:
                self._send(OWNER, message)
            case Outputs():
                for seat, progress in self._by_seat(message.progress):
                    self._send(seat, Outputs(progress))
                for report in message.progress:
                    if report.ending:
                        self._requests.pop(report.id, None)
            case Timings():
                for seat, timings in self._by_seat(message.timings):
                    self._send(seat, Timings(timings))
            case Placed():
                for seat, places in self._by_seat(message.places):
                    self._send(seat, Placed(places))
            case Reply():
                seat, call = self._calls.pop(message.id)
                if message.refusal is None:
                    self._announce(call.command, seat)
                self._send(seat, Reply(call.id, message.value, message.refusal))
            case Ready():
                self._ready = message
                self._send(OWNER, message)
            case _:
                if isinstance(message, ReplicaChanged):
                    self._replicas[message.dp_rank] = message
                for seat in tuple(self._links):
                    self._send(seat, message)

    def close(self) -> None:
        for link in self._links.values():
            link.close()

    def _take(self, seat: int, message: ToLoop) -> ToLoop | None:
        """What the loop is to see of a message, if anything."""
        match message:
            case Submit(names=names) if names:
                for spec, both in zip(message.requests, names, strict=True):
                    self._requests[spec.id] = _Origin(seat, both)
            case AbortNamed(rid=rid):
                origins = self._requests.items()
                return Abort([id_ for id_, origin in origins if rid in (None, *origin.names)])
            case Call(command=OpenSeat()):
                self._send(seat, Reply(message.id, self._open_seat()))
                return None
            case Call(command=CloseSeat(seat=closed)):
                abort = self._close_seat(closed)
                self._send(seat, Reply(message.id))
                return abort
            case Call():
                call = Call(next(self._call_ids), message.command)
                self._calls[call.id] = seat, message
                return call
            case Stop() if seat != OWNER:
                return self._close_seat(seat)
        return message

    def _open_seat(self) -> int:
        assert self._ready
        seat = next(self._seats)
        self._links[seat] = loop_link(self._directory, seat)
        self._send(seat, self._ready)
        self._send(seat, self._weights)
        for news in self._replicas.values():
            self._send(seat, news)
        return seat

    def _close_seat(self, seat: int) -> Abort:
        if link := self._links.pop(seat, None):
            link.close()
            loop_address(self._directory, seat).unlink(missing_ok=True)
        return Abort([id_ for id_, origin in self._requests.items() if origin.seat == seat])

    def _announce(self, command: Command, caller: int) -> None:
        """Between two steps' outputs, so that each result names the weights that made it."""
        if isinstance(command, Update):
            path = command.model_path if isinstance(command, UpdateFromDisk) else None
            self._weights = WeightsChanged(
                command.weight_version or self._weights.weight_version,
                path or self._weights.model_path,
            )
            for seat in self._links.keys() - {caller}:
                self._send(seat, self._weights)

    def _by_seat(self, items: Iterable[Item]) -> Iterator[tuple[int, list[Item]]]:
        groups = defaultdict(list)
        for item in items:
            origin = self._requests.get(item.id)
            groups[origin.seat if origin else OWNER].append(item)
        return iter(groups.items())

    def _send(self, seat: int, message: FromLoop) -> None:
        if link := self._links.get(seat):
            link.send(message)
