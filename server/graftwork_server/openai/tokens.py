"""`/tokenize` and `/detokenize`."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from graftwork.api import RequestError
from graftwork_server.bodies import check_batch_size, read_body
from graftwork_server.errors import FieldError
from graftwork_server.openai.chat_request import encode_chat
from graftwork_server.openai.common import tokenizer_of
from graftwork_server.responses import Json
from graftwork_server.service import Service

router = APIRouter()


class TokenizeBody(Struct):
    prompt: str | list[str] | None = None
    messages: Any = None
    add_special_tokens: bool | None = None


class DetokenizeBody(Struct):
    tokens: list[int | list[int]]
    skip_special_tokens: bool | None = None


@router.post("/tokenize")
@router.post("/v1/tokenize")
async def tokenize(request: Request) -> Response:
    service, body = Service.of(request), await read_body(request, TokenizeBody)
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("Give exactly one of prompt and messages.")
    if body.prompt is None:
        rows = [await encode_chat(service, await read_body(request, dict[str, Any]))]
    else:
        check_batch_size("prompt", body.prompt)
        rows = await asyncio.to_thread(
            tokenizer_of(service.engine).encode,
            [body.prompt] if isinstance(body.prompt, str) else body.prompt,
            add_special_tokens=body.add_special_tokens is not False,
        )
    is_batch = isinstance(body.prompt, list)
    return Json(
        {
            "tokens": rows if is_batch else rows[0],
            "count": list(map(len, rows)) if is_batch else len(rows[0]),
            "max_model_len": service.engine.model_info.context_length,
        }
    )


@router.post("/detokenize")
@router.post("/v1/detokenize")
async def detokenize(request: Request) -> Response:
    engine, body = Service.of(request).engine, await read_body(request, DetokenizeBody)
    tokenizer, size = tokenizer_of(engine), engine.model_info.vocab_size
    check_batch_size("tokens", body.tokens)
    is_batch = any(isinstance(item, list) for item in body.tokens)
    rows = body.tokens if is_batch else [body.tokens]

    def decode(row: Any) -> str:
        if not isinstance(row, list):
            raise FieldError("tokens", "must hold ids or id lists, not both.")
        if row and not 0 <= min(row) <= max(row) < size:
            raise FieldError("tokens", f"must be ids from 0 to {size - 1}.")
        return tokenizer.decode(row, skip_special_tokens=body.skip_special_tokens is not False)

    texts = await asyncio.to_thread(lambda: [decode(row) for row in rows])
    return Json({"text": texts if is_batch else texts[0]})
