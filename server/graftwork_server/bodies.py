"""Reads request bodies, within a limit."""

from typing import Any, TypeVar

import msgspec
from fastapi import HTTPException, Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from graftwork_server.errors import FieldError, SchemaError

T = TypeVar("T")

MAX_PROMPTS = 16384
"""A body within its limit could hold millions, each of which costs far more than its bytes."""


class BodyLimit:
    """Middleware that fails the reading of a body longer than `limit` bytes."""

    def __init__(self, app: ASGIApp, limit: int) -> None:
        self._app = app
        self._limit = limit

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        announced = int(Headers(scope=scope).get("content-length", 0))
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            self._check(announced)
            message = await receive()
            received += len(message.get("body", b""))
            self._check(received)
            return message

        return await self._app(scope, receive_within_limit, send)

    def _check(self, size: int) -> None:
        if size > self._limit:
            raise HTTPException(
                413, f"The body is over {self._limit} bytes. Send less, or raise --max-body-bytes."
            )


async def read_body(request: Request, schema: type[T]) -> T:
    """The JSON body as `schema`. Keys that it lacks are ignored, as SGLang's clients expect."""
    body = await request.body()
    try:
        return msgspec.json.decode(body.decode("utf-8-sig"), type=schema)
    except msgspec.ValidationError as error:
        raise SchemaError(str(error)) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise HTTPException(
            400, f"The body must be strict JSON in UTF-8, without NaN or Infinity: {error}"
        ) from None


def check_batch_size(field: str, value: object) -> None:
    """`value` is one prompt, as a text or ids, or a list of them."""
    if isinstance(value, list) and len(value) > MAX_PROMPTS and not isinstance(value[0], int):
        raise FieldError(field, f"can hold at most {MAX_PROMPTS} prompts. Send several requests.")


def unsupported(field: str, advice: str = "Leave it out.") -> FieldError:
    return FieldError(field, f"is not supported by this server. {advice}")


class Routed(msgspec.Struct, kw_only=True):
    """The fields by which SGLang places a request among sessions, replicas and servers."""

    session_params: Any = None
    bootstrap_host: Any = None
    bootstrap_port: Any = None
    bootstrap_room: Any = None
    data_parallel_rank: int | None = None
    routed_dp_rank: int | None = None

    def refuse_routing(self) -> None:
        for field in ("session_params", "bootstrap_host", "bootstrap_port", "bootstrap_room"):
            if getattr(self, field) is not None:
                raise unsupported(field)
        for field in ("data_parallel_rank", "routed_dp_rank"):
            if getattr(self, field):
                raise FieldError(field, "must be 0: this server has one replica.")
