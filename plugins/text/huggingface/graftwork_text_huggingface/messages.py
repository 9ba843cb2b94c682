"""Brings OpenAI's messages into the form that chat templates are written for."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from graftwork.api import RequestError

_IMAGE = {"type": "image"}


def normalize_messages(
    messages: Sequence[Mapping[str, Any]], has_images: bool = False
) -> list[dict[str, Any]]:
    """Copies with mappings for tool arguments, no null field, and text for content but images."""
    return [_message(m, f"messages[{index}]", has_images) for index, m in enumerate(messages)]


def with_parts(message: dict[str, Any]) -> dict[str, Any]:
    """A copy of a normalized message, with a list of parts for content."""
    if isinstance(text := message["content"], str):
        return message | {"content": [{"type": "text", "text": text}]}
    return message


def with_text_arguments(messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Copies of normalized messages, with JSON text for tool arguments."""

    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return [
        m | {"tool_calls": list(map(as_text, m["tool_calls"]))} if "tool_calls" in m else m
        for m in messages
    ]


def _message(message: Any, where: str, has_images: bool) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"{where} must be an object with a role.")
    # Templates ask whether a field is there, not whether it is null.
    result = {name: value for name, value in message.items() if value is not None}
    result["content"] = _content(result.get("content", ""), f"{where}.content", has_images)
    if calls := result.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise RequestError(f"{where}.tool_calls must be a list.")
        result["tool_calls"] = [_tool_call(call, f"{where}.tool_calls") for call in calls]
    return result


def _content(content: Any, where: str, has_images: bool) -> str | list[dict[str, str]]:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise RequestError(f"{where} must be a string, a list of parts or null.")
    if has_images and _IMAGE in content:
        return [
            part if part == _IMAGE else {"type": "text", "text": _part(part, f"{where}[{index}]")}
            for index, part in enumerate(content)
        ]
    return "\n".join(_part(part, f"{where}[{index}]") for index, part in enumerate(content))


def _part(part: Any, where: str) -> str:
    if not isinstance(part, Mapping) or not isinstance(part.get("type"), str):
        raise RequestError(f"{where} must be an object with a type.")
    if part["type"] != "text":
        kinds = "only text, and images if the model takes them"
        raise RequestError(f"{where} is of type {part['type'][:40]!r}. A chat can hold {kinds}.")
    text = part.get("text")
    if not isinstance(text, str):
        raise RequestError(f"{where}.text must be a string.")
    return text


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping):
        raise RequestError(f"Each of {where} must be an object with a function.")
    return {**call, "function": {**function, "arguments": _arguments(function.get("arguments"))}}


def _arguments(arguments: Any) -> dict[str, Any]:
    """Always a mapping: refusing what a model once wrote would block the rest of its chat."""
    if arguments is None or arguments == "":
        return {}
    if isinstance(arguments, Mapping):
        return dict(arguments)
    try:
        return msgspec.json.decode(arguments, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError, TypeError, UnicodeError):
        return {"arguments": arguments}
