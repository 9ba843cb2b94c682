"""`/v1/score`."""

from typing import Any

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from graftwork_server.bodies import check_batch_size, check_query_repeats, read_body, unsupported
from graftwork_server.errors import FieldError
from graftwork_server.responses import Json, while_connected
from graftwork_server.service import Service

router = APIRouter()


class ScoreBody(Struct):
    query: str | list[int]
    items: str | list[Any]
    label_token_ids: list[int]
    apply_softmax: bool | None = None
    item_first: bool | None = None
    model: str | None = None
    lora_path: Any = None
    embed_override_token_id: Any = None
    score_extraction_token: Any = None


@router.post("/v1/score")
async def score(request: Request) -> Response:
    service, body = Service.of(request), await read_body(request, ScoreBody)
    for field in ("embed_override_token_id", "score_extraction_token"):
        if getattr(body, field) is not None:
            raise unsupported(field)
    if body.lora_path or service.adapter_in(body.model):
        field = "lora_path" if body.lora_path else "model"
        raise FieldError(field, "can't name an adapter here. Use /generate with logprobs.")
    check_batch_size("items", body.items)
    if isinstance(body.items, list):
        check_query_repeats("items", body.query, body.items, service.options.max_body_bytes)
    work = service.engine.async_score(
        body.query,
        body.items,
        body.label_token_ids,
        bool(body.apply_softmax),
        bool(body.item_first),
    )
    result = await while_connected(request.receive, work)
    count = result.prompt_tokens
    usage = {"prompt_tokens": count, "completion_tokens": 0, "total_tokens": count}
    model = body.model or "default"
    return Json({"object": "scoring", "model": model, "scores": result.scores, "usage": usage})
