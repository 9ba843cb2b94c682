"""Puts the routes, the middleware and the error bodies together."""

from fastapi import FastAPI

from graftwork_server import errors
from graftwork_server.bodies import BodyLimit
from graftwork_server.openai import chat, completions, models
from graftwork_server.routes import generate, status
from graftwork_server.service import Service


def create_app(service: Service) -> FastAPI:
    # Bodies are read with msgspec, so a generated schema would be empty.
    app = FastAPI(title="Graftwork", openapi_url=None)
    app.state.service = service
    for module in (generate, completions, chat, models, status):
        app.include_router(module.router)
    for error_type in errors.HANDLED:
        app.add_exception_handler(error_type, errors.respond)
    # Middleware must be pure ASGI: `BaseHTTPMiddleware` copies every chunk through a queue.
    app.add_middleware(BodyLimit, limit=service.options.max_body_bytes)
    return app
