"""Pausing, memory and profiling, for the holder of the admin key.

These calls may block for minutes, so they run in Starlette's threads, not those that tokenize.
"""

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import PlainTextResponse
from msgspec import Struct
from msgspec.structs import asdict

from graftwork_server.bodies import read_body
from graftwork_server.contract import Access, Router
from graftwork_server.responses import Json
from graftwork_server.routes.common import NativeRoute
from graftwork_server.service import Service

router = Router(Access.ADMIN_KEY, route_class=NativeRoute)


class PauseBody(Struct):
    mode: str | None = None


class MemoryBody(Struct):
    tags: list[str] | None = None


class ProfileBody(Struct):
    output_dir: str | None = None
    start_step: int | None = None
    num_steps: int | None = None
    activities: list[str] | None = None
    with_stack: bool | None = None
    record_shapes: bool | None = None
    profile_by_stage: bool | None = None


@router.post("/pause_generation")
async def pause_generation(request: Request) -> Response:
    body = await read_body(request, PauseBody, optional=True)
    await run_in_threadpool(Service.of(request).engine.pause_generation, body.mode or "abort")
    return Json({"message": "Generation is paused.", "status": "ok"})


@router.post("/continue_generation")
async def continue_generation(request: Request) -> Response:
    await run_in_threadpool(Service.of(request).engine.continue_generation)
    return Json({"message": "Generation continues.", "status": "ok"})


@router.api_route("/release_memory_occupation", methods=["GET", "POST"])
async def release_memory(request: Request) -> Response:
    body = await read_body(request, MemoryBody, optional=True)
    await run_in_threadpool(Service.of(request).engine.release_memory_occupation, body.tags)
    return Json(None)


@router.api_route("/resume_memory_occupation", methods=["GET", "POST"])
async def resume_memory(request: Request) -> Response:
    body = await read_body(request, MemoryBody, optional=True)
    await run_in_threadpool(Service.of(request).engine.resume_memory_occupation, body.tags)
    return Json(None)


@router.api_route("/start_profile", methods=["GET", "POST"])
async def start_profile(request: Request) -> Response:
    body = await read_body(request, ProfileBody, optional=True)
    await run_in_threadpool(Service.of(request).engine.start_profile, **asdict(body))
    return PlainTextResponse("Start profiling.\n")


@router.api_route("/stop_profile", methods=["GET", "POST"])
async def stop_profile(request: Request) -> Response:
    await run_in_threadpool(Service.of(request).engine.stop_profile)
    return PlainTextResponse("Stop profiling. The steps that ran, if any, are in the trace.\n")
