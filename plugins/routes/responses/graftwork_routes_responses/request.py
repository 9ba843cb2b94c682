"""Turns a Responses request into a body for chat completions. Unknown fields are ignored."""

import logging
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from graftwork_server.api import FieldError

logger = logging.getLogger("graftwork.server")

Json = dict[str, Any]
Content = str | list[Json]

_STATEFUL = ("previous_response_id", "conversation", "prompt", "background")
_PASSED_ON = (
    "model",
    "stream",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "stop",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "parallel_tool_calls",
    "thinking_budget",
    "chat_template_kwargs",
    "priority",
    "cache_salt",
)


class _Reasoning(Struct):
    effort: str | None = None


class _Text(Struct):
    format: Json | None = None


class ResponsesBody(Struct, kw_only=True):
    input: str | Annotated[list[Json], Meta(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=0)] | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    reasoning: _Reasoning | None = None
    text: _Text | None = None
    metadata: Json | None = None
    top_logprobs: int | None = None
    truncation: str | None = None
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: Any = None
    lora_path: str | None = None

    model: str | None = None
    stream: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    parallel_tool_calls: bool | None = None
    thinking_budget: int | None = None
    chat_template_kwargs: Json | None = None
    priority: int | None = None
    cache_salt: str | None = None

    def chat(self) -> Json:
        for field in _STATEFUL:
            if getattr(self, field):
                reason = "needs stored state, and this server keeps none. Send all items as input."
                raise FieldError(field, reason)
        if self.top_logprobs:
            raise FieldError("top_logprobs", "is not supported here. Use /v1/chat/completions.")
        if self.truncation not in (None, "disabled"):
            raise FieldError("truncation", "must be 'disabled'. Shorten the input yourself.")
        choice = self.tool_choice
        if isinstance(choice, dict):
            if choice.get("type") != "function":
                raise FieldError("tool_choice", "can name only a tool of the type 'function'.")
            choice = {"type": "function", "function": {"name": choice.get("name")}}
        return {name: getattr(self, name) for name in _PASSED_ON} | {
            "messages": self._messages(),
            "max_tokens": self.max_output_tokens,
            "tools": list(self._functions()),
            "tool_choice": choice,
            "response_format": self.text and self.text.format,
            "reasoning_effort": self.reasoning and self.reasoning.effort,
        }

    def echo(self) -> Json:
        """The settings that a response repeats."""
        same = "instructions", "max_output_tokens", "reasoning", "temperature", "top_p"
        return {name: getattr(self, name) for name in same} | {
            "metadata": self.metadata or {},
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "text": {"format": (self.text and self.text.format) or {"type": "text"}},
            "tool_choice": self.tool_choice or "auto",
            "tools": [tool for tool in self.tools or () if tool.get("type") == "function"],
            "previous_response_id": None,
            "store": False,
            "truncation": "disabled",
        }

    def _messages(self) -> list[Json]:
        chat = _Conversation()
        if self.instructions:
            chat.add(_Message("system", self.instructions), "instructions")
        if isinstance(self.input, str):
            chat.add(_Message("user", self.input), "input")
        else:
            for place, item in enumerate(self.input):
                chat.add(_read_item(item, f"input[{place}]"), f"input[{place}]")
        return chat.messages()

    def _functions(self) -> Iterator[Json]:
        for tool in self.tools or ():
            if (kind := tool.get("type")) != "function":
                logger.warning("The tool of type %r is skipped: it is no function.", str(kind)[:40])
                continue
            fields = "name", "description", "parameters", "strict"
            function = {field: tool[field] for field in fields if tool.get(field) is not None}
            yield {"type": "function", "function": function}


class _Message(Struct, tag="message"):
    role: Literal["user", "assistant", "system", "developer"]
    content: Content


class _Thoughts(Struct, tag="reasoning"):
    content: list[Json] | None = None
    summary: list[Json] | None = None


class _Call(Struct, tag="function_call"):
    call_id: str
    name: str
    arguments: str


class _Output(Struct, tag="function_call_output"):
    call_id: str
    output: Content


_Item = _Message | _Thoughts | _Call | _Output


def _read_item(item: Json, where: str) -> _Item:
    try:
        read: _Item = msgspec.convert(item | {"type": item.get("type") or "message"}, _Item)
    except msgspec.ValidationError as error:
        reason = f"must be a message, reasoning, function_call or function_call_output: {error}"
        raise FieldError(where, reason) from None
    return read


class _Conversation:
    """Joins the items of one turn into one message."""

    def __init__(self) -> None:
        self._turns: list[Json] = []

    def add(self, item: _Item, where: str) -> None:
        match item:
            case _Output():
                output = _content(item.output, where)
                self._turns.append(
                    {"role": "tool", "tool_call_id": item.call_id, "content": [output]}
                )
            case _Call():
                function = {"name": item.name, "arguments": item.arguments}
                call = {"id": item.call_id, "type": "function", "function": function}
                self._turn("assistant").setdefault("tool_calls", []).append(call)
            case _Thoughts():
                if text := _text(item.content or item.summary or "", where):
                    self._turn("assistant").setdefault("reasoning_content", []).append(text)
            case _Message():
                role: str = item.role
                if role in ("system", "developer"):
                    # Many templates refuse a late system message, and moving it up would change
                    # the start of the prompt, which is cached.
                    is_early = not self._turns or self._turns[-1]["role"] == "system"
                    role = "system" if is_early else "user"
                self._turn(role)["content"].append(_content(item.content, where))

    def messages(self) -> list[Json]:
        texts = "content", "reasoning_content"
        return [
            turn | {field: _join(turn[field]) for field in texts if field in turn}
            for turn in self._turns
        ]

    def _turn(self, role: str) -> Json:
        if not self._turns or self._turns[-1]["role"] != role:
            self._turns.append({"role": role, "content": []})
        return self._turns[-1]


def _content(content: Content, where: str) -> Content:
    """A text or, if there are images, the parts of a chat message."""
    if isinstance(content, str) or all(part.get("type") != "input_image" for part in content):
        return _text(content, where)
    return [_part(part, where) for part in content]


def _part(part: Json, where: str) -> Json:
    if part.get("type") != "input_image":
        return {"type": "text", "text": _text([part], where)}
    if not (url := part.get("image_url")):
        raise FieldError(where, "has an input_image without an image_url. No files are kept here.")
    return {"type": "image_url", "image_url": url}


def _join(contents: list[Content]) -> Content:
    if all(isinstance(content, str) for content in contents):
        return "\n\n".join(map(str, contents))
    lists = ([{"type": "text", "text": c}] if isinstance(c, str) else c for c in contents)
    return [part for parts in lists for part in parts]


def _text(content: Content, where: str) -> str:
    if isinstance(content, str):
        return content
    texts = [part.get("text", part.get("refusal")) for part in content]
    for part, text in zip(content, texts, strict=True):
        if not isinstance(text, str):
            kind = str(part.get("type"))[:40]
            raise FieldError(
                where, f"has a part of type {kind!r} without text. Send text or images."
            )
    return "\n".join(map(str, texts))
