"""Health probes and the server's settings."""

import asyncio
from dataclasses import asdict
from typing import Any

from fastapi import APIRouter, Request, Response
from graftwork import Engine
from graftwork.api import EngineError

from graftwork_server.responses import Json
from graftwork_server.service import Service

router = APIRouter()

SILENCE_SECONDS = 20


@router.get("/health")
async def health(request: Request) -> Response:
    """Never waits for the step loop, whose own watchdog ends it if it hangs."""
    return Response(status_code=200 if Service.of(request).is_ready else 503)


@router.get("/health_generate")
async def health_generate(request: Request) -> Response:
    service = Service.of(request)
    if not service.is_ready:
        return Response(status_code=503)
    try:
        await asyncio.wait_for(_see_progress(service.engine), SILENCE_SECONDS)
    except (TimeoutError, EngineError):
        return Response(status_code=503)
    return Response()


@router.get("/server_info")
@router.get("/get_server_info")
async def server_info(request: Request) -> Response:
    service = Service.of(request)
    return Json(await service.engine.async_get_server_info() | asdict(service.options))


async def _see_progress(engine: Engine) -> None:
    """Under load any step will do, since a probe would wait behind the whole queue."""
    state = first = await _read_state(engine)
    while state["num_running_reqs"]:
        await asyncio.sleep(0.02)
        state = await _read_state(engine)
        if state["num_steps"] > first["num_steps"]:
            return
    probe = {"max_new_tokens": 1, "min_new_tokens": 0, "n": 1, "sampling_seed": 0}
    await engine.async_generate(input_ids=[0], sampling_params=probe)


async def _read_state(engine: Engine) -> Any:
    return (await engine.async_get_server_info())["internal_states"][0]
