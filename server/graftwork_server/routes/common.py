"""What SGLang's own routes share."""

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute

from graftwork.api import RequestError
from graftwork_server.errors import SchemaError, shorten
from graftwork_server.responses import Json


class NativeRoute(APIRoute):
    """Words a refusal as SGLang's own routes do, not as OpenAI's."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_natively(request: Request) -> Response:
            try:
                return await handle(request)
            except SchemaError:
                raise
            except RequestError as error:
                return Json({"error": {"message": shorten(str(error))}}, 400)

        return handle_natively
