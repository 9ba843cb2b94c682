"""All that a plugin needs to add HTTP routes. Name its class as `"module:Class"` in the record,
since importing this loads FastAPI."""

from graftwork_server.app import create_app
from graftwork_server.bodies import read_body
from graftwork_server.contract import Access, Router, Routes, RoutesContext, default_routes
from graftwork_server.errors import FieldError, describe_error, error_response
from graftwork_server.openai.chat_request import ChatAnswer, answer_chat, encode_chat, generate_chat
from graftwork_server.openai.parsing import ChatUpdate
from graftwork_server.options import ServerOptions
from graftwork_server.responses import EventStream, Json, while_connected
from graftwork_server.service import Service

__all__ = [
    "Access",
    "ChatAnswer",
    "ChatUpdate",
    "EventStream",
    "FieldError",
    "Json",
    "Router",
    "Routes",
    "RoutesContext",
    "ServerOptions",
    "Service",
    "answer_chat",
    "create_app",
    "default_routes",
    "describe_error",
    "encode_chat",
    "error_response",
    "generate_chat",
    "read_body",
    "while_connected",
]
