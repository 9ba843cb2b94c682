"""The provider."""

from collections.abc import AsyncIterator, Awaitable, Iterable
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response

from graftwork.api import EngineError, RequestError
from graftwork_routes_anthropic.reply import MessageBuilder
from graftwork_routes_anthropic.request import MessagesBody
from graftwork_server.api import (
    ChatAnswer,
    EventStream,
    Json,
    Routes,
    answer_chat,
    describe_error,
    encode_chat,
    read_body,
    while_connected,
)

_ERROR_TYPES = {400: "invalid_request_error", 413: "request_too_large", 503: "overloaded_error"}


class AnthropicRoutes(Routes):
    def routers(self) -> Iterable[APIRouter]:
        router = APIRouter()

        @router.post("/v1/messages")
        async def messages(request: Request) -> Response:
            return await _in_dialect(self._messages(request))

        @router.post("/v1/messages/count_tokens")
        async def count_tokens(request: Request) -> Response:
            return await _in_dialect(self._count_tokens(request))

        return [router]

    async def _messages(self, request: Request) -> Response:
        body, service = await read_body(request, MessagesBody), self.context.service
        chat = body.chat(can_think=service.engine.parsers.reasoning is not None)
        chat["lora_path"] = service.adapter_in(body.model) or body.lora_path
        # Agents ask for as many tokens as Anthropic's models can give, whatever the context here.
        answering = answer_chat(service, chat, fit_max_tokens=True)
        answer = await while_connected(request.receive, answering)
        model = body.model or service.engine.model_info.served_model_name
        builder = MessageBuilder(model, body.max_tokens)
        events = _events(answer, builder)
        if body.stream:
            return _NamedEvents(answer, events)
        async for _ in events:
            pass
        return Json(builder.message)

    async def _count_tokens(self, request: Request) -> Response:
        chat = (await read_body(request, MessagesBody)).chat(can_think=False)
        return Json({"input_tokens": len(await encode_chat(self.context.service, chat))})


async def _events(answer: ChatAnswer, builder: MessageBuilder) -> AsyncIterator[object]:
    async for update in answer:
        for event in builder.take(update):
            yield event


class _NamedEvents(EventStream):
    def frame(self, event: Any) -> bytes:
        return f"event: {event['type']}\n".encode() + super().frame(event)

    def ending(self, error: Exception | None) -> bytes:
        return self.frame(_error_body(error)) if error else b""


async def _in_dialect(work: Awaitable[Response]) -> Response:
    try:
        return await work
    except (RequestError, EngineError, HTTPException) as error:
        return Json(_error_body(error), describe_error(error)["code"])


def _error_body(error: Exception) -> dict[str, Any]:
    described = describe_error(error)
    kind = _ERROR_TYPES.get(described["code"], "api_error")
    return {"type": "error", "error": {"type": kind, "message": described["message"]}}
