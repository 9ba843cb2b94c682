"""Turns a Messages request into a body for chat completions. Unknown fields are ignored."""

import json
import logging
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from graftwork_server.api import FieldError

logger = logging.getLogger("graftwork.server")

Json = dict[str, Any]
Content = str | list[Json]

_BILLING_HEADER = "x-anthropic-billing-header"
"""Opens a line that changes with every call, and so would keep any turn from hitting the cache."""


class Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: Content


class Tool(Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: str
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: Json


class OutputConfig(Struct):
    format: OutputFormat | None = None
    effort: str | None = None


class MessagesBody(Struct, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    model: str | None = None
    system: Content | None = None
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    stream: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop_sequences: list[str] | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None
    cache_salt: str | None = None
    lora_path: str | None = None

    def chat(self, *, can_think: bool) -> Json:
        messages = self._messages()
        thinking = self.thinking or Thinking("disabled")
        thinks = thinking.type != "disabled"
        config = self.output_config or OutputConfig()
        output = config.format or self.output_format
        choice = self.tool_choice or ToolChoice("auto")
        last = messages[-1] if messages else {}
        return {
            "messages": messages,
            "continue_final_message": last.get("role") == "assistant" and "tool_calls" not in last,
            "max_tokens": self.max_tokens,
            "stream": self.stream,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": self.top_k,
            "stop": self.stop_sequences,
            "cache_salt": self.cache_salt,
            "tools": list(self._functions()),
            "tool_choice": _tool_choice(choice),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "response_format": output and {"type": "json_schema", "schema": output.schema},
            "reasoning_effort": config.effort,
            "chat_template_kwargs": {"enable_thinking": thinks, "thinking": thinks},
            "thinking_budget": thinking.budget_tokens if thinks and can_think else None,
        }

    def _messages(self) -> list[Json]:
        system = [_system_text(self.system or "", "system")]
        turns: list[Json] = []
        for place, message in enumerate(self.messages):
            where = f"messages[{place}].content"
            if message.role == "assistant":
                turns.append(_assistant(message.content, where))
            elif message.role == "user":
                turns += _user(message.content, where)
            elif not turns:
                system.append(_system_text(message.content, where))
            elif text := _system_text(message.content, where):
                # Many templates refuse a late system message, and moving it up would change the
                # start of the prompt, which is cached.
                turns.append({"role": "user", "content": [_part(_Text(text))]})
        opening = "\n\n".join(filter(None, system))
        return [{"role": "system", "content": opening}] * bool(opening) + _merge_users(turns)

    def _functions(self) -> Iterator[Json]:
        for tool in self.tools or ():
            if tool.type not in (None, "custom"):
                logger.warning("The tool of type %r is skipped: it is no function.", tool.type[:40])
                continue
            function = {
                "name": tool.name,
                "description": tool.description or "",
                "parameters": tool.input_schema or {"type": "object"},
            }
            strict = {} if tool.strict is None else {"strict": tool.strict}
            yield {"type": "function", "function": function | strict}


class _Text(Struct, tag="text"):
    text: str


class _Base64(Struct, tag="base64"):
    data: str


class _Url(Struct, tag="url"):
    url: str


class _Image(Struct, tag="image"):
    source: _Base64 | _Url


class _Thinking(Struct, tag="thinking"):
    thinking: str


class _Redacted(Struct, tag="redacted_thinking"):
    pass


class _ToolUse(Struct, tag="tool_use"):
    id: str
    name: str
    input: Json


class _ToolResult(Struct, tag="tool_result"):
    tool_use_id: str
    content: Content | None = None
    is_error: bool | None = None


def _blocks(content: Content, where: str, *kinds: Any) -> Iterator[Any]:
    by_tag = {kind.__struct_config__.tag: kind for kind in kinds}
    for place, block in enumerate([] if isinstance(content, str) else content):
        field, tag = f"{where}[{place}]", str(block.get("type"))[:40]
        if tag not in by_tag:
            raise FieldError(field, f"is of type {tag!r}. Here it can be: {', '.join(by_tag)}.")
        try:
            yield msgspec.convert(block, by_tag[tag])
        except msgspec.ValidationError as error:
            raise FieldError(field, f"is not valid: {error}") from None
    if isinstance(content, str):
        yield _Text(content)


def _system_text(content: Content, where: str) -> str:
    texts = (block.text for block in _blocks(content, where, _Text))
    kept = (t.partition("\n")[2] if t.startswith(_BILLING_HEADER) else t for t in texts)
    return "\n\n".join(filter(None, kept))


def _user(content: Content, where: str) -> Iterator[Json]:
    for block in _blocks(content, where, _Text, _Image, _ToolResult):
        if not isinstance(block, _ToolResult):
            yield {"role": "user", "content": [_part(block)]}
            continue
        blocks = list(
            _blocks(block.content or "", f"{where}: a tool_result's content", _Text, _Image)
        )
        if block.is_error:
            first = blocks.pop(0).text if isinstance(blocks[0], _Text) else ""
            blocks.insert(0, _Text(f"Error: {first}"))
        parts = [_part(each) for each in blocks]
        yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": parts}


def _part(block: _Text | _Image) -> Json:
    if isinstance(block, _Text):
        return {"type": "text", "text": block.text}
    source = block.source
    url = source.url if isinstance(source, _Url) else f"data:;base64,{source.data}"
    return {"type": "image_url", "image_url": {"url": url}}


def _assistant(content: Content, where: str) -> Json:
    blocks = list(_blocks(content, where, _Text, _Thinking, _Redacted, _ToolUse))
    message = {
        "reasoning_content": "".join(b.thinking for b in blocks if isinstance(b, _Thinking)),
        "tool_calls": [_call(block) for block in blocks if isinstance(block, _ToolUse)],
    }
    text = "".join(block.text for block in blocks if isinstance(block, _Text))
    return {"role": "assistant", "content": text} | {k: v for k, v in message.items() if v}


def _call(block: _ToolUse) -> Json:
    function = {"name": block.name, "arguments": json.dumps(block.input)}
    return {"id": block.id, "type": "function", "function": function}


def _merge_users(turns: list[Json]) -> list[Json]:
    """The API reads neighbouring user messages as one, and some templates insist on that."""
    merged: list[Json] = []
    for is_user, run in groupby(turns, lambda turn: turn["role"] == "user"):
        if is_user:
            merged.append({"role": "user", "content": [p for turn in run for p in turn["content"]]})
        else:
            merged += run
    return merged


def _tool_choice(choice: ToolChoice) -> str | Json:
    if choice.type == "tool":
        return {"type": "function", "function": {"name": choice.name or ""}}
    return "required" if choice.type == "any" else choice.type
