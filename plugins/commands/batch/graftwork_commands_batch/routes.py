"""Calls the server's own routes, without a socket."""

import asyncio
import logging
from collections.abc import MutableMapping
from typing import Any

from graftwork import Engine
from graftwork.api import CommandContext, EngineError
from graftwork_commands_batch import BatchOptions
from graftwork_commands_batch.inputs import Request
from graftwork_server.api import RoutesContext, ServerOptions, Service, create_app, default_routes

logger = logging.getLogger("graftwork.batch")

Message = MutableMapping[str, Any]


class LocalRoutes:
    def __init__(self, engine: Engine, context: CommandContext) -> None:
        options: BatchOptions = context.options
        service = Service(
            ServerOptions(
                max_body_bytes=options.max_body_bytes,
                sampling_defaults=options.sampling_defaults,
                enable_cache_report=options.enable_cache_report,
                return_token_ids=options.return_token_ids,
            )
        )
        service.attach(engine)
        self._engine = engine
        names = default_routes(context)
        routes = context.build_enabled("routes", names, RoutesContext(service=service))
        self._app = create_app(service, routes)

    async def answer(self, request: Request) -> tuple[int, bytes]:
        """The status and the body. What is no fault of the request's is never its answer."""
        status, body = await self._post(request)
        if status >= 500 and not self._engine.is_alive:
            raise EngineError("The engine has stopped. Run this again to go on from here.")
        return status, body

    async def _post(self, request: Request) -> tuple[int, bytes]:
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": request.body})
        outgoing: list[Message] = []

        async def send(message: Message) -> None:
            outgoing.append(message)

        scope = {
            "type": "http",
            "method": "POST",
            "path": request.url,
            "query_string": b"",
            "headers": [(b"content-type", b"application/json")],
        }
        try:
            await self._app(scope, incoming.get, send)
        except Exception:
            if not outgoing:
                raise
            logger.exception("Line %d failed.", request.line)  # The app has answered 500.
        return outgoing[0]["status"], b"".join(part.get("body", b"") for part in outgoing[1:])
