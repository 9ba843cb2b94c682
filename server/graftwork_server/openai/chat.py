"""`/v1/chat/completions`."""

import asyncio
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec import Meta

from graftwork.api import Chat
from graftwork_server.bodies import read_body, unsupported
from graftwork_server.errors import FieldError, SchemaError
from graftwork_server.openai.common import OpenAIBody, tokenizer_of
from graftwork_server.openai.logprobs import Spelling, chat_logprobs
from graftwork_server.openai.reply import Choice, Reply, ending
from graftwork_server.responses import Result, while_connected
from graftwork_server.service import Service

router = APIRouter()

Count = Annotated[int, Meta(ge=0)]


class ChatBody(OpenAIBody, kw_only=True):
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: Count | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    return_prompt_token_ids: bool | None = None
    modalities: list[str] | None = None
    chat_template: Any = None
    functions: Any = None
    function_call: Any = None
    audio: Any = None
    web_search_options: Any = None

    def refuse_unsupported(self, served_model_name: str) -> None:
        super().refuse_unsupported(served_model_name)
        if self.chat_template is not None or "chat_template" in (self.chat_template_kwargs or ()):
            raise unsupported("chat_template", "The operator sets it, with --chat-template.")
        if self.tool_choice not in (None, "auto", "none"):
            raise unsupported("tool_choice", "Give 'auto' or 'none': a call can't be forced.")
        if self.modalities not in (None, ["text"]):
            raise unsupported("modalities", "Only text is generated.")
        for field in ("functions", "function_call", "audio", "web_search_options"):
            if getattr(self, field) is not None:
                raise unsupported(field)
        if self.top_logprobs and not self.logprobs:
            raise FieldError("top_logprobs", "needs logprobs to be true.")

    def chat(self) -> Chat:
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        return Chat(
            messages=self.messages,
            tools=None if self.tool_choice == "none" else self.tools or None,
            continue_final_message=bool(self.continue_final_message),
            template_variables=effort | (self.chat_template_kwargs or {}),
        )

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


class ChatReply(Reply):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, service: Service, prompt_ids: list[int]) -> None:
        super().__init__(body, service.options)
        self._spelling = Spelling(tokenizer_of(service.engine)) if body.logprobs else None
        if self.has_token_ids or body.return_prompt_token_ids:
            self.prompt_ids = [prompt_ids]

    def whole_choice(self, index: int, result: Result) -> Choice:
        message = {"role": "assistant", "content": result["text"]}
        logprobs = self._logprobs(result)
        choice = {"index": index, "message": message, "logprobs": logprobs, **ending(result)}
        return choice | self._extras(index, result, is_first=True)

    def chunk_choices(self, index: int, chunk: Result, is_first: bool) -> Iterator[Choice]:
        if is_first:
            yield _delta(index, {"role": "assistant", "content": ""})
        logprobs = self._logprobs(chunk)
        extras = self._extras(index, chunk, is_first)
        last = {"hidden_states": extras.pop("hidden_states")} if "hidden_states" in extras else {}
        if chunk["text"] or extras or (logprobs and logprobs["content"]):
            yield _delta(index, {"content": chunk["text"]}, logprobs) | extras
        if chunk["meta_info"]["finish_reason"]:
            yield _delta(index, last) | ending(chunk)

    def _extras(self, index: int, result: Result, is_first: bool) -> Choice:
        extras = self.extras(index, result, is_first)
        if self.has_token_ids:
            extras["response_token_ids"] = extras["token_ids"]  # SGLang's name, in chat.
        return extras

    def _logprobs(self, result: Result) -> dict[str, Any] | None:
        return chat_logprobs(self._spelling, result["meta_info"]) if self._spelling else None


def _delta(index: int, delta: dict[str, Any], logprobs: object = None) -> Choice:
    return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": None}


@router.post("/v1/chat/completions")
async def chat(request: Request) -> Response:
    body = await read_body(request, ChatBody)
    return await while_connected(request.receive, _chat(Service.of(request), body))


async def encode_chat(service: Service, request: Mapping[str, Any]) -> list[int]:
    """The prompt of `request`, which is a body for `/v1/chat/completions`."""
    return await _encode(service, _as_body(request))


async def generate_chat(service: Service, request: Mapping[str, Any]) -> Any:
    """Run such a body, with that route's checks and defaults.

    Gives what `Engine.async_generate` does. If the body has `stream`, the chunks are deltas.
    """
    body = _as_body(request)
    return await _generate(service, body, await _encode(service, body))


async def _chat(service: Service, body: ChatBody) -> Response:
    prompt_ids = await _encode(service, body)
    reply = ChatReply(body, service, prompt_ids)
    return await reply.respond(await _generate(service, body, prompt_ids))


def _as_body(request: Mapping[str, Any]) -> ChatBody:
    try:
        return msgspec.convert(request, ChatBody)
    except msgspec.ValidationError as error:
        raise SchemaError(str(error)) from None


async def _encode(service: Service, body: ChatBody) -> list[int]:
    tokenizer = tokenizer_of(service.engine)
    body.refuse_unsupported(service.engine.model_info.served_model_name)
    return await asyncio.to_thread(tokenizer.encode_chat, body.chat())


async def _generate(service: Service, body: ChatBody, prompt_ids: list[int]) -> Any:
    engine, options = service.engine, service.options
    defaults = engine.model_info.sampling_defaults if options.sampling_defaults == "model" else {}
    return await engine.async_generate(
        input_ids=prompt_ids,
        **body.keywords(body.token_limit, dict(defaults)),
        return_logprob=bool(body.logprobs),
        top_logprobs_num=body.top_logprobs,
        continues_prompt=bool(body.continue_final_message),
    )
