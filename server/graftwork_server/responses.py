"""JSON and event-stream responses, and work that ends when its client leaves."""

import asyncio
import logging
from collections.abc import AsyncIterable, AsyncIterator, Coroutine
from contextlib import aclosing, suppress
from typing import Any, Protocol, TypeVar

import msgspec
from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from graftwork.api import EngineError, RequestError
from graftwork_server import errors

logger = logging.getLogger("graftwork.server")

_LINE_BREAKS = [(chr(code).encode(), b"\\u%04x" % code) for code in (0x85, 0x2028, 0x2029)]

_encode = msgspec.json.Encoder().encode

T = TypeVar("T")
Result = dict[str, Any]
"""One of the engine's results, or a chunk of one."""


class ResultStream(Protocol):
    def __aiter__(self) -> AsyncIterator[Any]: ...

    async def aclose(self) -> None: ...


class Json(Response):
    """Always strict: msgspec writes a number that isn't finite as null."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


class EventStream(Response):
    """Sends `events`, which are made from `source`. Closes `source` however the response ends.

    Another dialect of events overrides `frame` and `ending`.
    """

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

    def frame(self, event: object) -> bytes:
        line = _encode(event)
        if not line.isascii():
            # JSON allows these bare, but clients that use `str.splitlines` would cut the event.
            for character, escape in _LINE_BREAKS:
                line = line.replace(character, escape)
        return b"data: %b\n\n" % line

    def ending(self, error: Exception | None) -> bytes:
        """The last bytes of the stream, which `error` may have cut short."""
        report = self.frame({"error": errors.describe_error(error)}) if error else b""
        return report + b"data: [DONE]\n\n"

    async def _send_all(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        failure = None
        sent = 0
        try:
            async for event in self._events:
                body = self.frame(event)
                await send({"type": "http.response.body", "body": body, "more_body": True})
                sent += 1
                if sent % 64 == 0:
                    await asyncio.sleep(0)  # A stream that is behind would never give way.
        except Exception as error:
            if not isinstance(error, EngineError | RequestError):
                logger.exception("A stream failed.")
            failure = error
        await send({"type": "http.response.body", "body": self.ending(failure)})


async def while_connected(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """Await `work`, or cancel it and raise `ClientDisconnect`. Read the body first, if at all."""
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
