"""What a chat request says about tools, and what must be enforced for it."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

import msgspec
from msgspec import Struct

from graftwork.api import CallRules, ParserStream, Piece, PieceKind, Tool, ToolParser
from graftwork_server.errors import FieldError

logger = logging.getLogger("graftwork.server")

MAX_TOOLS = 1024
_NAME = re.compile(r"[\w./-]{1,128}")
_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class Function(Struct):
    name: str
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def tool(self) -> Tool:
        """Arguments are an object, whether the schema says so or not."""
        schema = _ANY_OBJECT | self.parameters if self.parameters else _NO_ARGUMENTS
        return Tool(name=self.name, parameters=schema)


class _FunctionTool(Struct):
    function: Function
    type: Literal["function"] = "function"


def read_functions(tools: Sequence[Mapping[str, Any]] | None) -> list[Function]:
    if tools and len(tools) > MAX_TOOLS:
        raise FieldError("tools", f"can hold at most {MAX_TOOLS} functions.")
    try:
        functions = [tool.function for tool in msgspec.convert(tools or [], list[_FunctionTool])]
    except msgspec.ValidationError as error:
        raise FieldError("tools", f"must each have the type and a function: {error}") from None
    for name, count in Counter(function.name for function in functions).items():
        if not _NAME.fullmatch(name):
            reason = f"has the name {name!r}. Use 1 to 128 letters, digits or any of _ - . /"
            raise FieldError("tools", reason)
        if count > 1:
            raise FieldError("tools", f"has {count} functions named {name!r}. Rename them.")
    return functions


@dataclass(frozen=True)
class ToolUse:
    """The calls that a reply may hold."""

    parser: ToolParser
    tools: Sequence[Tool]
    constraint: Mapping[str, Any]
    """Sampling parameters, for the calls and the answer's form together."""
    calls_lead: bool
    """Whether a reply that opens with text holds no calls, whatever that text says."""

    def open(self) -> ParserStream:
        stream = self.parser.open(self.tools)
        return _CallsOrText(stream) if self.calls_lead else stream


class _CallsOrText(ParserStream):
    """Passes an answer on as it was written: a string in its JSON may spell out a call."""

    def __init__(self, calls: ParserStream) -> None:
        self._calls: ParserStream | None = calls
        self._undecided: str | None = ""

    def push(self, text: str, *, final: bool = False) -> list[Piece]:
        if self._calls is None:
            return [Piece(PieceKind.TEXT, text)] if text else []
        pieces = self._calls.push(text, final=final)
        if self._undecided is not None:
            self._undecided += text
            if pieces and pieces[0].kind is PieceKind.TEXT:
                self._calls = None
                return [Piece(PieceKind.TEXT, self._undecided)]
        if pieces:
            self._undecided = None
        return pieces


def plan_tool_use(
    parser: ToolParser | None,
    tools: Sequence[Mapping[str, Any]] | None,
    choice: str | Mapping[str, Any] | None,
    parallel: bool,
    form: Mapping[str, Any],
) -> ToolUse | None:
    """`form` has the sampling parameter that the request holds its answer to, if any."""
    functions = read_functions(tools)
    required = choice not in (None, "auto", "none")
    if required and choice != "required":
        functions, parallel = [_named(functions, choice)], False
    if required and not functions:
        raise FieldError("tool_choice", "requires a call, but there are no tools. Give some.")
    if choice == "none" or not functions:
        return None
    strict = any(function.strict for function in functions)
    field = "tool_choice" if required else "tools" if strict else "parallel_tool_calls"
    if parser is None:
        if required or strict:
            raise FieldError(field, "can't be enforced. Start the server with --tool-call-parser.")
        _warn_of_no_parser()
        return None
    offered = [function.tool() for function in functions]
    is_either = bool(form) and not required and "structural_tag" not in form
    if not (required or strict or not parallel or is_either):
        return ToolUse(parser, offered, form, calls_lead=False)
    # A forced call leaves no answer for a JSON format to apply to.
    if form and not is_either and "json_schema" not in form:
        raise FieldError(next(iter(form)), f"can't be combined with this request's {field}.")
    enforced = [_enforced(function, required) for function in functions]
    rules = CallRules(tools=enforced, required=required or is_either, parallel=parallel)
    calls = parser.constrain(rules)
    if is_either and "structural_tag" not in (calls or ()):
        raise FieldError("tools", "can't be combined with a format in this tool-call parser.")
    if calls is None:
        raise FieldError(field, "can't be enforced in this tool-call parser's format. Relax it.")
    return ToolUse(parser, offered, {**calls, **form} if is_either else calls, is_either)


def _named(functions: Sequence[Function], choice: object) -> Function:
    try:
        name = msgspec.convert(choice, _FunctionTool).function.name
    except msgspec.ValidationError:
        reason = 'must be auto, none, required or {"type": "function", "function": {"name": ...}}.'
        raise FieldError("tool_choice", reason) from None
    for function in functions:
        if function.name == name:
            return function
    raise FieldError("tool_choice", f"names {name!r}, which is not among the tools.")


def _enforced(function: Function, required: bool) -> Tool:
    is_strict = required if function.strict is None else function.strict
    return function.tool() if is_strict else replace(function.tool(), parameters=_ANY_OBJECT)


@cache
def _warn_of_no_parser() -> None:
    logger.warning("A request has tools, but without --tool-call-parser calls come back as text.")
