"""Routes that concern all callers, but which SGLang allows without an admin key."""

import asyncio
import time

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import PlainTextResponse
from msgspec import Struct

from graftwork_server.bodies import read_body, read_seconds
from graftwork_server.contract import Access, Router
from graftwork_server.responses import Json, while_connected
from graftwork_server.routes.common import NativeRoute
from graftwork_server.service import Service

router = Router(Access.STRONGEST_KEY, route_class=NativeRoute)


class AbortBody(Struct):
    rid: str | None = None
    abort_all: bool | None = None


@router.post("/abort_request")
async def abort_request(request: Request) -> Response:
    body = await read_body(request, AbortBody)
    Service.of(request).engine.abort_request(body.rid, bool(body.abort_all))
    return Response()


@router.get("/profile")
async def stage_times(request: Request) -> Response:
    reset = request.query_params.get("reset", "").lower() in ("1", "true")
    return Json(await run_in_threadpool(Service.of(request).engine.get_stage_times, reset))


@router.api_route("/clear_hicache_storage_backend", methods=["GET", "POST"])
@router.post("/hicache/storage-backend/clear")
async def clear_hicache_storage(request: Request) -> Response:
    await run_in_threadpool(Service.of(request).engine.clear_hicache_storage)
    return PlainTextResponse("Hierarchical cache storage backend cleared.\n")


@router.api_route("/flush_cache", methods=["GET", "POST"])
async def flush_cache(request: Request) -> Response:
    engine = Service.of(request).engine
    deadline = time.monotonic() + read_seconds(request, "timeout", default=0)

    async def flush_once_idle() -> Response:
        while not (await run_in_threadpool(engine.flush_cache)).success:
            if time.monotonic() >= deadline:
                advice = "Requests are running or waiting. Try later, or add ?timeout=SECONDS.\n"
                return PlainTextResponse(f"The cache was not flushed. {advice}", 400)
            await asyncio.sleep(0.05)
        return PlainTextResponse("Cache flushed.\n")

    return await while_connected(request.receive, flush_once_idle())
