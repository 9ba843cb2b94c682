"""Probes, which need no key."""

import asyncio
from collections.abc import Mapping
from typing import Any

from fastapi import Request, Response

from graftwork import Engine
from graftwork.api import Caller, EngineError, OverloadedError
from graftwork_server.contract import Access, Router
from graftwork_server.responses import Json
from graftwork_server.routes.status import read_states
from graftwork_server.service import Service

router = Router(Access.OPEN)

SILENCE_SECONDS = 20


@router.get("/health")
@router.get("/ready")
async def health(request: Request) -> Response:
    """Never waits for the step loop, whose own watchdog ends it if it hangs."""
    service = Service.of(request)
    return _serving(service.engine) if service.is_ready else Response(status_code=503)


@router.get("/health_generate")
async def health_generate(request: Request) -> Response:
    service = Service.of(request)
    if not service.is_ready:
        return Response(status_code=503)
    try:
        await asyncio.wait_for(_see_progress(service.engine), SILENCE_SECONDS)
    except (TimeoutError, EngineError):
        return Response(status_code=503)
    return _serving(service.engine)


def _serving(engine: Engine) -> Response:
    """Still 200 without some replicas, or a supervisor would take the others down too."""
    lost = sorted(engine.lost_replicas)
    return Json({"status": "degraded", "lost_replicas": lost}) if lost else Response()


async def _see_progress(engine: Engine) -> None:
    for dp_rank, state in (await read_states(engine)).items():
        try:
            await _see_step(engine, dp_rank, state)
        except (EngineError, OverloadedError):
            if dp_rank not in engine.lost_replicas:
                raise


async def _see_step(engine: Engine, dp_rank: int, first: Mapping[str, Any]) -> None:
    """Under load any step will do, since a probe would wait behind the whole queue."""
    state = first
    while state["num_running_reqs"]:
        await asyncio.sleep(0.02)
        state = (await read_states(engine)).get(dp_rank, {})
        if not state or state["num_steps"] > first["num_steps"]:
            return
    probe = {"max_new_tokens": 1, "min_new_tokens": 0, "n": 1, "sampling_seed": 0}
    with Caller(is_probe=True).calling():
        if engine.model_info.is_embedding:
            await engine.async_encode(input_ids=[0], routed_dp_rank=dp_rank)
        else:
            await engine.async_generate(
                input_ids=[0], sampling_params=probe, routed_dp_rank=dp_rank
            )
