"""Loading and unloading LoRA adapters, for the holder of the admin key."""

from dataclasses import asdict

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from msgspec import Struct

from graftwork_server.bodies import read_body
from graftwork_server.contract import Access, Router
from graftwork_server.responses import Json
from graftwork_server.routes.common import NativeRoute
from graftwork_server.service import Service

router = Router(Access.ADMIN_KEY, route_class=NativeRoute)


class UnloadBody(Struct):
    lora_name: str


class LoadBody(UnloadBody):
    lora_path: str
    pinned: bool | None = None


@router.post("/load_lora_adapter")
async def load_adapter(request: Request) -> Response:
    load, body = Service.of(request).engine.load_lora_adapter, await read_body(request, LoadBody)
    result = await run_in_threadpool(load, body.lora_name, body.lora_path, bool(body.pinned))
    return Json(asdict(result), 200 if result.success else 400)


@router.post("/unload_lora_adapter")
async def unload_adapter(request: Request) -> Response:
    engine, body = Service.of(request).engine, await read_body(request, UnloadBody)
    result = await run_in_threadpool(engine.unload_lora_adapter, body.lora_name)
    return Json(asdict(result), 200 if result.success else 400)
