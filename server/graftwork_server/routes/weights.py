"""Weight updates, for the holder of the admin key. Tensors travel as safetensors."""

from collections.abc import Callable
from typing import Any

import msgspec
from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from msgspec import Struct

from graftwork.api import RequestError
from graftwork_server.bodies import read_body, set_body_limit, unsupported
from graftwork_server.contract import Access, Router
from graftwork_server.errors import FieldError, SchemaError, shorten
from graftwork_server.responses import Json
from graftwork_server.routes.common import NativeRoute
from graftwork_server.service import Service
from graftwork_server.tensors import read_tensors

router = Router(Access.ADMIN_KEY, route_class=NativeRoute)


class UpdateBody(Struct, kw_only=True):
    load_format: str | None = None
    flush_cache: bool | None = None
    abort_all_requests: bool | None = None
    weight_version: str | None = None

    def keywords(self) -> dict[str, Any]:
        return {
            "flush_cache": self.flush_cache is not False,
            "abort_all_requests": bool(self.abort_all_requests),
            "weight_version": self.weight_version,
        }


class DiskBody(UpdateBody, kw_only=True):
    model_path: str
    keep_pause: bool | None = None


class TensorBody(UpdateBody, kw_only=True):
    serialized_named_tensors: bytes | list[bytes]
    """In base64. SGLang's clients send a copy for each rank."""


class GroupBody(Struct, kw_only=True):
    group_name: str = "weight_update_group"


class JoinBody(GroupBody, kw_only=True):
    master_address: str
    master_port: int
    rank_offset: int
    world_size: int
    backend: str = "nccl"


class BroadcastBody(UpdateBody, kw_only=True):
    names: list[str]
    dtypes: list[str]
    shapes: list[list[int]]
    group_name: str = "weight_update_group"


@router.post("/update_weights_from_disk")
async def from_disk(request: Request) -> Response:
    engine, body = Service.of(request).engine, await read_body(request, DiskBody)
    if body.keep_pause:
        raise unsupported("keep_pause", "Call /pause_generation first.")
    return await _outcome(
        engine.update_weights_from_disk, body.model_path, body.load_format, **body.keywords()
    )


@router.post("/update_weights_from_tensor")
async def from_tensor(request: Request) -> Response:
    service = Service.of(request)
    update = service.engine.update_weights_from_tensor
    set_body_limit(request, service.options.max_weights_body_bytes, "--max-weights-body-bytes")
    try:
        bucket, body = await _read_bucket(request)
    except RequestError as error:
        return Json({"success": False, "message": shorten(str(error))}, 400)
    return await _outcome(update, read_tensors(bucket), body.load_format, **body.keywords())


@router.post("/init_weights_update_group")
async def join_group(request: Request) -> Response:
    engine, body = Service.of(request).engine, await read_body(request, JoinBody)
    return await _outcome(engine.init_weights_update_group, **msgspec.structs.asdict(body))


@router.post("/update_weights_from_distributed")
async def from_group(request: Request) -> Response:
    engine, body = Service.of(request).engine, await read_body(request, BroadcastBody)
    if body.load_format is not None:
        raise unsupported("load_format", "Broadcast whole tensors, one by one.")
    described = body.names, body.dtypes, body.shapes, body.group_name
    return await _outcome(engine.update_weights_from_distributed, *described, **body.keywords())


@router.post("/destroy_weights_update_group")
async def leave_group(request: Request) -> Response:
    body = await read_body(request, GroupBody, optional=True)
    return await _outcome(Service.of(request).engine.destroy_weights_update_group, body.group_name)


@router.post("/begin_weight_update")
async def begin_update(request: Request) -> Response:
    return await _outcome(Service.of(request).engine.begin_weight_update)


@router.post("/end_weight_update")
async def end_update(request: Request) -> Response:
    return await _outcome(Service.of(request).engine.end_weight_update)


async def _read_bucket(request: Request) -> tuple[bytes, UpdateBody]:
    """A file as the body, with the settings in the query string, or else JSON."""
    media_type = request.headers.get("content-type", "").partition(";")[0]
    if media_type.strip().lower() == "application/octet-stream":
        try:
            settings = msgspec.convert(dict(request.query_params), UpdateBody, strict=False)
        except msgspec.ValidationError as error:
            raise SchemaError(str(error)) from None
        return await request.body(), settings
    body = await read_body(request, TensorBody)
    copies = body.serialized_named_tensors
    if isinstance(copies, bytes):
        return copies, body
    if not copies or any(copy != copies[0] for copy in copies[1:]):
        raise FieldError("serialized_named_tensors", "must hold one safetensors file, in base64.")
    return copies[0], body


async def _outcome(call: Callable[..., tuple[Any, ...]], *given: Any, **named: Any) -> Response:
    success, message, *count = await run_in_threadpool(call, *given, **named)
    paused = {"num_paused_requests": count[0]} if count else {}
    return Json(
        {"success": success, "message": shorten(message), **paused}, 200 if success else 400
    )
