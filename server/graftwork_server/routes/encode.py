"""`/encode` and `/classify`: `Engine.async_encode` over HTTP."""

from typing import Any

from fastapi import APIRouter, Request, Response

from graftwork.api import RequestError
from graftwork_server.bodies import Pooled, check_batch_size, read_body, unsupported
from graftwork_server.errors import SchemaError, shorten
from graftwork_server.responses import Json, while_connected
from graftwork_server.routes.common import NativeRoute
from graftwork_server.service import Service

router = APIRouter(route_class=NativeRoute)


class EncodeBody(Pooled, kw_only=True):
    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    dimensions: int | None = None
    input_embeds: Any = None


@router.api_route("/encode", methods=["POST", "PUT"])
@router.api_route("/classify", methods=["POST", "PUT"])
async def encode(request: Request) -> Response:
    engine = Service.of(request).engine
    try:
        body = await read_body(request, EncodeBody)
    except SchemaError as error:
        return Json({"error": shorten(str(error))}, 400)
    if body.input_embeds is not None:
        raise unsupported("input_embeds", "Send text or input_ids.")
    if (body.text is None) == (body.input_ids is None):
        raise RequestError("Give exactly one of text and input_ids.")
    check_batch_size("text", body.text)
    check_batch_size("input_ids", body.input_ids)
    inputs: dict[str, Any] = {"prompt": body.text, "input_ids": body.input_ids}
    work = engine.async_encode(**inputs, dimensions=body.dimensions, **body.keywords())
    return Json(await while_connected(request.receive, work))
