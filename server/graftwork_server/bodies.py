"""Reads request bodies, within a limit."""

import math
from collections.abc import Sized
from typing import Any, TypeVar

import msgspec
from fastapi import HTTPException, Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from graftwork_server.errors import FieldError, SchemaError

T = TypeVar("T")

MAX_PROMPTS = 16384
"""A body within its limit could hold millions, each of which costs far more than its bytes."""
MAX_SECONDS = 3600

_LIMIT = "graftwork.body_limit"
_BOOTSTRAP = ("bootstrap_host", "bootstrap_port", "bootstrap_room")


class _Limit(msgspec.Struct):
    size: int
    flag: str

    def check(self, size: int) -> None:
        if size > self.size:
            reason = f"The body is over {self.size} bytes. Send less, or raise {self.flag}."
            raise HTTPException(413, reason)


class BodyLimit:
    """Middleware that fails the reading of a body longer than `limit` bytes.

    A route may change that for its own request with `set_body_limit`.
    """

    def __init__(self, app: ASGIApp, limit: int) -> None:
        self._app = app
        self._limit = limit

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        announced = int(Headers(scope=scope).get("content-length", 0))
        received = 0
        limit = scope[_LIMIT] = _Limit(self._limit, "--max-body-bytes")

        async def receive_within_limit() -> Message:
            nonlocal received
            limit.check(announced)
            message = await receive()
            received += len(message.get("body", b""))
            limit.check(received)
            return message

        return await self._app(scope, receive_within_limit, send)


def set_body_limit(request: Request, size: int, flag: str) -> None:
    limit = request.scope[_LIMIT]
    limit.size, limit.flag = size, flag


async def read_body(request: Request, schema: type[T], *, optional: bool = False) -> T:
    """The JSON body as `schema`, a type that msgspec can decode. Keys that it lacks are ignored.

    As with SGLang, `5.0` and `"5"` do for 5. An `optional` body that is empty counts as `{}`.
    """
    body = await request.body() or (b"{}" if optional else b"")
    try:
        return msgspec.json.decode(body.decode("utf-8-sig"), type=schema, strict=False)
    except msgspec.ValidationError as error:
        raise SchemaError(str(error)) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise HTTPException(
            400, f"The body must be strict JSON in UTF-8, without NaN or Infinity: {error}"
        ) from None


def read_seconds(request: Request, name: str, default: float) -> float:
    """A duration in the query string."""
    try:
        seconds = float(request.query_params.get(name, default))
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds <= MAX_SECONDS:
        raise FieldError(name, f"must be a number of seconds from 0 to {MAX_SECONDS}.")
    return seconds


def check_batch_size(field: str, value: object) -> None:
    """`value` is one prompt, as a text or ids, or a list of them."""
    if isinstance(value, list) and len(value) > MAX_PROMPTS and not isinstance(value[0], int):
        raise FieldError(field, f"can hold at most {MAX_PROMPTS} prompts. Send several requests.")


def check_query_repeats(field: str, query: Sized, items: Sized, limit: int) -> None:
    """The query is repeated for each item, so a small body could stand for a huge batch."""
    if len(query) * len(items) > limit:
        reason = f"times the query's length is over --max-body-bytes ({limit}). Send fewer."
        raise FieldError(field, reason)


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
        if self.session_params is not None:
            raise unsupported("session_params")

    def placement(self) -> dict[str, Any]:
        """The arguments for `generate` that bear on the choice of a replica or a server."""
        names = (*_BOOTSTRAP, "data_parallel_rank", "routed_dp_rank")
        return {name: value for name in names if (value := getattr(self, name)) is not None}


class Pooled(Routed, kw_only=True):
    """The fields that the routes for embedding, classifying and ranking share."""

    rid: str | list[str] | None = None
    priority: int | list[int] | None = None
    cache_salt: str | list[str] | None = None
    extra_key: str | list[str] | None = None
    metadata: dict[str, Any] | list[dict[str, Any]] | None = None
    image_data: Any = None
    audio_data: Any = None
    video_data: Any = None
    lora_path: Any = None

    def keywords(self) -> dict[str, Any]:
        """The arguments for the engine, less the inputs."""
        self.refuse_routing()
        for field in ("image_data", "audio_data", "video_data", "lora_path"):
            if getattr(self, field):
                raise unsupported(field)
        for field in _BOOTSTRAP:
            if getattr(self, field) is not None:
                raise unsupported(field)
        rank, *others = set(self.placement().values()) or {None}
        if others:
            raise FieldError("data_parallel_rank", "and routed_dp_rank disagree. Give only one.")
        names = ("rid", "priority", "cache_salt", "extra_key", "metadata")
        return {name: getattr(self, name) for name in names} | {"routed_dp_rank": rank}
