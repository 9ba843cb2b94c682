"""Parses text that a caller already has, such as the output of `/generate`."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct

from graftwork.api import Piece, PieceKind
from graftwork_server.bodies import read_body
from graftwork_server.errors import FieldError
from graftwork_server.openai.tools import read_functions
from graftwork_server.responses import Json
from graftwork_server.routes.common import NativeRoute
from graftwork_server.service import Service

router = APIRouter(route_class=NativeRoute)


class CallsBody(Struct):
    text: Annotated[str, Meta(max_length=2**17)]  # Text full of false starts is slow to read.
    tools: list[dict[str, Any]] | None = None
    tool_call_parser: str | None = None


class ReasoningBody(Struct):
    text: Annotated[str, Meta(max_length=2**19)]
    reasoning_parser: str | None = None


@router.post("/parse_function_call")
async def parse_function_call(request: Request) -> Response:
    body = await read_body(request, CallsBody)
    parsers = Service.of(request).engine.parsers
    parser = parsers.tool_named(body.tool_call_parser) if body.tool_call_parser else parsers.tool
    if parser is None:
        raise FieldError("tool_call_parser", "is needed, as the server has no --tool-call-parser.")
    tools = [function.tool() for function in read_functions(body.tools)]
    pieces = await asyncio.to_thread(parser.open(tools).push, body.text, final=True)
    places = {tool.name: place for place, tool in enumerate(tools)}
    calls: list[dict[str, Any]] = []
    for piece in pieces:
        if piece.kind is PieceKind.CALL:
            calls.append({"tool_index": places[piece.text], "name": piece.text, "parameters": ""})
        elif piece.kind is PieceKind.ARGUMENTS:
            calls[-1]["parameters"] += piece.text
    return Json({"normal_text": _joined(pieces, PieceKind.TEXT), "calls": calls})


@router.post("/separate_reasoning")
async def separate_reasoning(request: Request) -> Response:
    body = await read_body(request, ReasoningBody)
    parsers, name = Service.of(request).engine.parsers, body.reasoning_parser
    parser = parsers.reasoning_named(name) if name else parsers.reasoning
    if parser is None:
        raise FieldError("reasoning_parser", "is needed, as the server has no --reasoning-parser.")
    stream = parser.open(parser.state_after(""))
    pieces = await asyncio.to_thread(stream.push, body.text, final=True)
    thoughts, text = _joined(pieces, PieceKind.THOUGHT), _joined(pieces, PieceKind.TEXT)
    return Json({"reasoning_text": thoughts, "text": text})


def _joined(pieces: list[Piece], kind: PieceKind) -> str:
    return "".join(piece.text for piece in pieces if piece.kind is kind)
