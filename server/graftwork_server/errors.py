"""Turns exceptions into SGLang's error bodies."""

from http import HTTPStatus
from typing import Any

import msgspec
from fastapi import Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from graftwork.api import EngineError, OverloadedError, RequestError, name_failure

MAX_MESSAGE_CHARS = 500
HANDLED = (HTTPException, RequestError, EngineError, ClientDisconnect, Exception)
"""Starlette still logs an error that only the last of these matches."""


class SchemaError(RequestError):
    """The body is JSON, but a field is missing or of the wrong type."""


class FieldError(RequestError):
    """A request refused because of one field, which OpenAI's clients show as `param`."""

    def __init__(self, field: str, reason: str) -> None:
        super().__init__(f"{field} {reason}")
        self.field = field


def describe_error(error: Exception) -> dict[str, Any]:
    """The error in OpenAI's form. Its `code` is the HTTP status."""
    status, message = _classify(error)
    name = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error")
    return {
        "object": "error",
        "message": shorten(message),
        "type": f"{name}Error",
        "param": error.field if isinstance(error, FieldError) else None,
        "code": status,
    }


def shorten(message: str) -> str:
    """Keep both ends of a message that quotes a long name: the cause and the way out."""
    half = MAX_MESSAGE_CHARS // 2
    return message if len(message) <= 2 * half else f"{message[:half]}...{message[-half:]}"


async def respond(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException) and (advice := _way_out(request, error)):
        error.detail += f". {advice}"
    response = error_response(error)
    if not isinstance(error, HANDLED[:-1]):
        # uvicorn is about to drop the connection, so the client's next request must not use it.
        response.headers["connection"] = "close"
    return response


def _way_out(request: Request, error: HTTPException) -> str | None:
    """For the router's own refusals, which say nothing but their status."""
    if error.detail == "Method Not Allowed" and error.headers:
        return f"Use {error.headers['Allow']}."
    if error.detail != "Not Found":
        return None
    if (path := request.url.path) == "/metrics":
        return "Start the server with --enable-metrics."
    if path.startswith("/v1/v1/"):
        return "Leave /v1 out of this client's base URL."
    return None if path.startswith("/v1/") else "An OpenAI client's base URL must end in /v1."


def error_response(error: Exception) -> Response:
    """What a route answers if it lets `error` escape."""
    body = describe_error(error)
    headers = error.headers if isinstance(error, HTTPException) else None
    return Response(msgspec.json.encode(body), body["code"], headers, "application/json")


def _classify(error: Exception) -> tuple[int, str]:
    match error:
        case HTTPException():
            return error.status_code, error.detail
        case RequestError():
            return 400, str(error)
        case ClientDisconnect():
            return 400, "The client has disconnected."
        case OverloadedError():
            return 503, str(error)
        case EngineError():
            return 500, str(error)
    return 500, f"The server failed with {name_failure(error)}. Its log has the cause."
