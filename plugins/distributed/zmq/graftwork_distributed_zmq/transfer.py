"""A transfer whose halves meet over ZeroMQ. A subclass has another library carry the bytes."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, cast

import zmq.asyncio

from graftwork.api import Grant, Half, KVTransfer, Meeting, Outcome, Setback, TransferContext
from graftwork_distributed_zmq._decode import DecodeSide
from graftwork_distributed_zmq._messages import abridged
from graftwork_distributed_zmq._prefill import PrefillSide
from graftwork_distributed_zmq.carrier import Carrier


class LinkedTransfer(KVTransfer):
    """All its work is on a thread of its own, so that the other server never waits for a step."""

    name = "zmq"

    def __init__(self, context: TransferContext) -> None:
        super().__init__(context)
        self._bug: BaseException | None = None
        with ExitStack() as cleanup:
            sockets = zmq.asyncio.Context()
            cleanup.callback(sockets.destroy)
            kind = PrefillSide if context.role == "prefill" else DecodeSide
            self._side = side = kind(context, self.name, sockets)
            self.port = side.port
            side.carrier = self.build_carrier()
            if side.carrier:
                cleanup.callback(side.carrier.close)
            self._cleanup = cleanup.pop_all()
        self._loop = asyncio.SelectorEventLoop()
        self._loop.set_exception_handler(self._note_bug)
        self._main = self._loop.create_task(side.run())
        self._thread = threading.Thread(target=self._run, name="graftwork-transfer", daemon=True)
        self._thread.start()

    def build_carrier(self) -> Carrier | None:
        """Without one, the bytes go over the link itself."""
        return None

    def open(self, half: Half) -> None:
        short = {name: abridged(term) for name, term in half.terms.items()}
        self._post(self._side.open, half.request_id, half.meeting, half.size, short)

    def decline(self, meeting: Meeting, setback: Setback) -> None:
        self._post(self._side.decline, meeting, setback)

    def send(self, request_id: str, note: bytes) -> None:
        self._post(cast(PrefillSide, self._side).send, request_id, note)

    def release(self, request_id: str, setback: Setback) -> None:
        self._post(self._side.release, request_id, setback)

    def poll(self) -> Sequence[Grant | Outcome]:
        if self._bug:
            raise RuntimeError(f"The {self.name} transfer has stopped.") from self._bug
        events = self._side.events
        return [events.popleft() for _ in range(len(events))] if events else ()

    def close(self) -> None:
        if not self._loop.is_closed():
            self._post(self._main.cancel)
            self._thread.join()
            self._cleanup.close()
            self._loop.close()

    def _post(self, work: Callable[..., object], *arguments: object) -> None:
        self._loop.call_soon_threadsafe(work, *arguments)

    def _run(self) -> None:
        try:
            with suppress(asyncio.CancelledError):
                self._loop.run_until_complete(self._main)
        except Exception as error:
            self._bug = error

    def _note_bug(self, _: asyncio.AbstractEventLoop, details: dict[str, Any]) -> None:
        self._bug = details.get("exception") or RuntimeError(details["message"])
