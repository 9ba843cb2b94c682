"""The provider."""

from collections.abc import AsyncIterator, Iterable
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response

from graftwork_routes_responses.reply import ResponseBuilder
from graftwork_routes_responses.request import ResponsesBody
from graftwork_server.api import (
    ChatAnswer,
    EventStream,
    Json,
    Routes,
    answer_chat,
    describe_error,
    read_body,
    while_connected,
)


class ResponsesRoutes(Routes):
    def routers(self) -> Iterable[APIRouter]:
        router = APIRouter()
        router.add_api_route("/v1/responses", self._respond, methods=["POST"])
        router.add_api_route("/v1/responses/{id}", _not_stored, methods=["GET", "DELETE"])
        router.add_api_route("/v1/responses/{id}/cancel", _not_stored, methods=["POST"])
        return [router]

    async def _respond(self, request: Request) -> Response:
        body, service = await read_body(request, ResponsesBody), self.context.service
        chat = body.chat() | {"lora_path": service.adapter_in(body.model) or body.lora_path}
        answer = await while_connected(request.receive, answer_chat(service, chat))
        model = body.model or service.engine.model_info.served_model_name
        builder = ResponseBuilder({"model": model, **body.echo()})
        if body.stream:
            return _NamedEvents(answer, builder)
        async for _ in _events(answer, builder):
            pass
        return Json(builder.response)


async def _not_stored() -> Response:
    raise HTTPException(404, "This server stores no responses. To cancel one, disconnect.")


async def _events(answer: ChatAnswer, builder: ResponseBuilder) -> AsyncIterator[object]:
    for event in builder.start():
        yield event
    async for update in answer:
        for event in builder.take(update):
            yield event


class _NamedEvents(EventStream):
    def __init__(self, answer: ChatAnswer, builder: ResponseBuilder) -> None:
        super().__init__(answer, _events(answer, builder))
        self._builder = builder

    def frame(self, event: Any) -> bytes:
        return f"event: {event['type']}\n".encode() + super().frame(event)

    def ending(self, error: Exception | None) -> bytes:
        if error is None:
            return b""
        described = describe_error(error)
        code = "invalid_prompt" if described["code"] == 400 else "server_error"
        return self.frame(self._builder.fail(code, described["message"]))
