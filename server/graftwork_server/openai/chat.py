"""`/v1/chat/completions`."""

import asyncio
from collections.abc import Iterator
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from graftwork.api import Chat, Tokenizer
from msgspec import Meta

from graftwork_server.bodies import read_body, unsupported
from graftwork_server.errors import FieldError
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

    def __init__(self, body: ChatBody, tokenizer: Tokenizer, *, report_cache: bool) -> None:
        super().__init__(body, report_cache=report_cache)
        self._spelling = Spelling(tokenizer) if body.logprobs else None

    def whole_choice(self, index: int, result: Result) -> Choice:
        message = {"role": "assistant", "content": result["text"]}
        logprobs = self._logprobs(result)
        return {"index": index, "message": message, "logprobs": logprobs, **ending(result)}

    def chunk_choices(self, index: int, chunk: Result, is_first: bool) -> Iterator[Choice]:
        if is_first:
            yield _delta(index, {"role": "assistant", "content": ""})
        logprobs = self._logprobs(chunk)
        if chunk["text"] or (logprobs and logprobs["content"]):
            yield _delta(index, {"content": chunk["text"]}, logprobs)
        if chunk["meta_info"]["finish_reason"]:
            yield _delta(index, {}) | ending(chunk)

    def _logprobs(self, result: Result) -> dict[str, Any] | None:
        return chat_logprobs(self._spelling, result["meta_info"]) if self._spelling else None


def _delta(index: int, delta: dict[str, str], logprobs: object = None) -> Choice:
    return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": None}


@router.post("/v1/chat/completions")
async def chat(request: Request) -> Response:
    body = await read_body(request, ChatBody)
    return await while_connected(request.receive, _chat(Service.of(request), body))


async def _chat(service: Service, body: ChatBody) -> Response:
    engine, options = service.engine, service.options
    tokenizer = tokenizer_of(engine)
    body.refuse_unsupported(engine.model_info.served_model_name)
    defaults = engine.model_info.sampling_defaults if options.sampling_defaults == "model" else {}
    output = await engine.async_generate(
        input_ids=await asyncio.to_thread(tokenizer.encode_chat, body.chat()),
        **body.keywords(body.token_limit, dict(defaults)),
        return_logprob=bool(body.logprobs),
        top_logprobs_num=body.top_logprobs,
        continues_prompt=bool(body.continue_final_message),
    )
    reply = ChatReply(body, tokenizer, report_cache=options.enable_cache_report)
    return await reply.respond(output)
