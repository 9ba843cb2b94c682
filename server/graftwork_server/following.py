"""`graftwork serve` on a node other than 0, which answers probes and nothing else."""

import logging
from collections.abc import Callable
from contextlib import ExitStack

from fastapi import FastAPI, HTTPException, Response

from graftwork.api import Follower, Node
from graftwork_server.errors import error_response
from graftwork_server.listener import Listener, leave_out_of_access_log
from graftwork_server.options import ServerOptions

logger = logging.getLogger("graftwork.server")

_PROBES = ("/health", "/health_generate", "/ping", "/ready")
_SECONDS_TO_STOP = 20
"""What node 0 may need after its drain, to abort the rest and end its loop."""


def follow(
    node: Node,
    start: Callable[[], Follower],
    options: ServerOptions,
    log_level: str,
    until: Callable[[], bool],
) -> None:
    follower: Follower | None = None
    with ExitStack() as cleanup:
        if node.local_rank == 0:  # A machine has only one such port.
            listener = cleanup.enter_context(Listener(options.host, options.port))
            leave_out_of_access_log(options.uvicorn_access_log_exclude_prefixes)
            app = _probes(node, lambda: follower is not None and follower.is_serving)
            listener.start(app, log_level)
            logger.info("Answering probes on %s. Only node 0 serves the API.", listener.url)
        follower = start()
        cleanup.callback(follower.close, options.drain_timeout + _SECONDS_TO_STOP)
        while not follower.wait(0.1) and not until():
            pass


def _probes(node: Node, is_serving: Callable[[], bool]) -> FastAPI:
    async def probe() -> Response:
        return Response(status_code=200 if is_serving() else 503)

    async def refuse(*_: object) -> Response:
        reason = f"This is node {node.rank}, which only answers probes. Send requests to node 0."
        return error_response(HTTPException(404, reason))

    app = FastAPI(openapi_url=None, exception_handlers={404: refuse})
    for path in _PROBES:
        app.get(path)(probe)
    return app
