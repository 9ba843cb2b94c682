"""`/v1/embeddings`, `/v1/classify` and `/v1/rerank`."""

import base64
import struct
import time
import uuid
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from msgspec import Meta

from graftwork.api import RequestError
from graftwork_server.bodies import (
    Pooled,
    check_batch_size,
    check_query_repeats,
    read_body,
    unsupported,
)
from graftwork_server.errors import FieldError
from graftwork_server.responses import Json, while_connected
from graftwork_server.service import Service

router = APIRouter()


class InputBody(Pooled, kw_only=True):
    input: str | list[str | int | list[int]]
    model: str | None = None

    def inputs(self) -> dict[str, Any]:
        """For the engine, always as a batch."""
        check_batch_size("input", self.input)
        items: Any = [self.input] if isinstance(self.input, str) else self.input
        if len(kinds := set(map(type, items))) != 1:
            raise FieldError("input", "must be a text, a list of ids, or several of one kind.")
        if kinds == {str}:
            return {"prompt": items}
        return {"input_ids": [items] if kinds == {int} else items}


class EmbeddingsBody(InputBody, kw_only=True):
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None


class RerankBody(Pooled, kw_only=True):
    query: str
    documents: Annotated[list[str], Meta(min_length=1)]
    top_n: Annotated[int, Meta(ge=1)] | None = None
    return_documents: bool | None = None
    instruct: Any = None


@router.post("/v1/embeddings")
async def embeddings(request: Request) -> Response:
    engine, body = Service.of(request).engine, await read_body(request, EmbeddingsBody)
    work = engine.async_encode(**body.inputs(), dimensions=body.dimensions, **body.keywords())
    results = await while_connected(request.receive, work)
    spell = _as_base64 if body.encoding_format == "base64" else list
    data = [
        {"object": "embedding", "index": index, "embedding": spell(result["embedding"])}
        for index, result in enumerate(results)
    ]
    return Json(_listing(body, data, results))


@router.post("/v1/classify")
async def classify(request: Request) -> Response:
    engine, body = Service.of(request).engine, await read_body(request, InputBody)
    work = engine.async_classify(**body.inputs(), **body.keywords())
    results = await while_connected(request.receive, work)
    data = [
        {"index": i, "label": r["label"], "probs": r["probs"], "num_classes": len(r["probs"])}
        for i, r in enumerate(results)
    ]
    stamp = {"id": f"classify-{uuid.uuid4().hex}", "created": int(time.time())}
    return Json(stamp | _listing(body, data, results))


@router.post("/v1/rerank")
async def rerank(request: Request) -> Response:
    service, body = Service.of(request), await read_body(request, RerankBody)
    if body.instruct is not None:
        raise unsupported("instruct", "Put it into the query.")
    check_batch_size("documents", body.documents)
    check_query_repeats("documents", body.query, body.documents, service.options.max_body_bytes)
    if (count := len(service.engine.model_info.labels)) > 1:
        raise RequestError(f"Ranking needs a model with one label, and this one has {count}.")
    pairs = [(body.query, document) for document in body.documents]
    work = service.engine.async_rerank(pairs, **body.keywords())
    ranked: list[dict[str, Any]] = [
        {"score": result["embedding"], "index": index, "meta_info": result["meta_info"]}
        | ({} if body.return_documents is False else {"document": body.documents[index]})
        for index, result in enumerate(await while_connected(request.receive, work))
    ]
    ranked.sort(key=lambda item: -item["score"])
    return Json(ranked[: body.top_n])


def _as_base64(vector: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


def _listing(body: InputBody, data: list[Any], results: list[Any]) -> dict[str, Any]:
    count = sum(result["meta_info"]["prompt_tokens"] for result in results)
    usage = {"prompt_tokens": count, "completion_tokens": 0, "total_tokens": count}
    return {"object": "list", "model": body.model or "default", "data": data, "usage": usage}
