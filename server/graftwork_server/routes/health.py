"""Probes, which need no key."""

import asyncio

from fastapi import Request, Response

from graftwork import Engine
from graftwork.api import Caller, EngineError
from graftwork_server.contract import Access, Router
from graftwork_server.routes.status import read_state
from graftwork_server.service import Service

router = Router(Access.OPEN)

SILENCE_SECONDS = 20


@router.get("/health")
@router.get("/ready")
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


async def _see_progress(engine: Engine) -> None:
    """Under load any step will do, since a probe would wait behind the whole queue."""
    state = first = await read_state(engine)
    while state["num_running_reqs"]:
        await asyncio.sleep(0.02)
        state = await read_state(engine)
        if state["num_steps"] > first["num_steps"]:
            return
    probe = {"max_new_tokens": 1, "min_new_tokens": 0, "n": 1, "sampling_seed": 0}
    with Caller(is_probe=True).calling():
        if engine.model_info.is_embedding:
            await engine.async_encode(input_ids=[0])
        else:
            await engine.async_generate(input_ids=[0], sampling_params=probe)
