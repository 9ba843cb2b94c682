"""Another dialect of chat, written with nothing but the public API."""

from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter, Request

from graftwork.api import Provider, RequestError, hookimpl, option
from graftwork_server.api import (
    Access,
    EventStream,
    Json,
    Router,
    Routes,
    describe_error,
    encode_chat,
    generate_chat,
    read_body,
    while_connected,
)


@dataclass(frozen=True)
class DialectOptions:
    enable_dialect: bool = option(False, "Serve /dialect.")
    stamp: str = option("none", "A header for every answer.")


class NamedEvents(EventStream):
    def frame(self, event):
        return b"event: text\n" + super().frame(event["text"])

    def ending(self, error):
        return b"event: end\n\n"


class Dialect(Routes):
    def routers(self):
        service = self.context.service
        plain, nested, public = APIRouter(), APIRouter(), Router(Access.OPEN)

        @plain.post("/dialect")
        async def answer(request: Request):
            body = await read_body(request, dict[str, Any])
            try:
                output = await while_connected(request.receive, generate_chat(service, body))
            except RequestError as error:
                return Json({"oops": describe_error(error)["message"]}, 422)
            return NamedEvents(output, output) if body.get("stream") else Json(output["text"])

        @nested.post("/count")
        async def count(request: Request):
            return len(await encode_chat(service, await request.json()))

        @public.api_route("/dialect/{anything}", methods=["GET", "POST"])
        async def hello():
            return "hello"

        plain.include_router(nested, prefix="/dialect")
        return plain, public

    def wrap(self, app):
        async def stamped(scope, receive, send):
            async def send_with_stamp(message):
                if "headers" in message:
                    stamp = b"x-stamp", self.context.options.stamp.encode()
                    message["headers"] = [*message["headers"], stamp]
                await send(message)

            await app(scope, receive, send_with_stamp)

        return stamped


class Single(Routes):
    path = "/named"

    def routers(self):
        router = APIRouter()
        router.add_api_route(self.path, lambda: "here")
        return [router]


class Rival(Single):
    path = "/v1/models"


@hookimpl
def graftwork_routes():
    yield Provider("dialect", Dialect, options=DialectOptions, selected_by="enable_dialect")
    yield Provider("named", Single)
    yield Provider("rival", Rival)
