"""JSON and event-stream responses, and work that ends when its client leaves."""

import asyncio
import logging
from collections.abc import AsyncIterable, AsyncIterator, Coroutine
from contextlib import aclosing, suppress
from typing import Any, Protocol, TypeVar

import msgspec
from fastapi import Response
from graftwork.api import EngineError, RequestError
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from graftwork_server import errors

logger = logging.getLogger("graftwork.server")

_LINE_BREAKS = [(chr(code).encode(), b"\\u%04x" % code) for code in (0x85, 0x2028, 0x2029)]

T = TypeVar("T")
Result = dict[str, Any]
"""One of the engine's results, or a chunk of one."""


class ResultStream(Protocol):
    def __aiter__(self) -> AsyncIterator[Result]: ...

    async def aclose(self) -> None: ...


class Json(Response):
    """Always strict: msgspec writes a number that isn't finite as null."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


class EventStream(Response):
    """Sends `events`, which are made from `source`. Closes `source` however the response ends."""

    media_type = "text/event-stream"

    def __init__(self, source: ResultStream, events: AsyncIterable[object]) -> None:
        super().__init__(headers={"cache-control": "no-cache", "x-accel-buffering": "no"})
        del self.headers["content-length"]
        self._source = source
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._source):
            with suppress(ClientDisconnect):
                await while_connected(receive, self._send_all(send))

    async def _send_all(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        ending = b"data: [DONE]\n\n"
        sent = 0
        try:
            async for event in self._events:
                await send({"type": "http.response.body", "body": _frame(event), "more_body": True})
                sent += 1
                if sent % 64 == 0:
                    await asyncio.sleep(0)  # A stream that is behind would never give way.
        except Exception as error:
            if not isinstance(error, EngineError | RequestError):
                logger.exception("A stream failed.")
            ending = _frame({"error": errors.describe(error)}) + ending
        await send({"type": "http.response.body", "body": ending})


def _frame(event: object) -> bytes:
    line = msgspec.json.encode(event)
    if not line.isascii():
        # JSON allows these bare, but clients that use `str.splitlines` would cut the event there.
        for character, escape in _LINE_BREAKS:
            line = line.replace(character, escape)
    return b"data: %b\n\n" % line


async def while_connected(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """Await `work`, or cancel it and raise `ClientDisconnect`. The body must have been read."""
    task = asyncio.create_task(work)
    watcher = asyncio.create_task(_wait_for_disconnect(receive))
    try:
        await asyncio.wait((task, watcher), return_when=asyncio.FIRST_COMPLETED)
    finally:
        watcher.cancel()
        if task.cancel():
            await asyncio.wait((task,))
    if task.cancelled():
        raise ClientDisconnect
    return task.result()


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
