"""Puts the routes, the middleware and the error bodies together."""

from collections.abc import Mapping

from fastapi import APIRouter, FastAPI
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from graftwork.api import Caller, ConfigurationError
from graftwork_server import errors
from graftwork_server.bodies import BodyLimit
from graftwork_server.contract import Routes, RoutesContext
from graftwork_server.keys import KeyCheck
from graftwork_server.openai.routes import OpenAIRoutes
from graftwork_server.routes.native import NativeRoutes
from graftwork_server.service import Service


def create_app(service: Service, routes: Mapping[str, Routes] | None = None) -> FastAPI:
    """Serve `routes`, by name, or else our own. The first one's middleware is outermost."""
    if routes is None:
        context = RoutesContext(service=service)
        routes = {"openai": OpenAIRoutes(context), "sglang": NativeRoutes(context)}
    # Bodies are read with msgspec, so a generated schema would be empty.
    app = FastAPI(title="Graftwork", openapi_url=None)
    app.state.service = service
    routers = _distinct_routers(routes)
    for router in routers:
        app.include_router(router)
    for error_type in errors.HANDLED:
        app.add_exception_handler(error_type, errors.respond)

    # Innermost first. All must be pure ASGI: `BaseHTTPMiddleware` copies chunks through a queue.
    options = service.options
    for provider in reversed(list(routes.values())):
        app.add_middleware(provider.wrap)
    app.add_middleware(_as_caller)
    app.add_middleware(BodyLimit, limit=options.max_body_bytes)
    app.add_middleware(KeyCheck, routers=routers, options=options)
    if origins := options.allowed_origins:
        app.add_middleware(CORSMiddleware, origins, allow_methods=["*"], allow_headers=["*"])
    return app


def _as_caller(app: ASGIApp) -> ASGIApp:
    """Shows the headers to the engine's middleware and observers, whichever route calls it."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        with Caller(headers=Headers(raw=scope.get("headers", [])), is_remote=True).calling():
            await app(scope, receive, send)

    return call


def _distinct_routers(routes: Mapping[str, Routes]) -> list[APIRouter]:
    routers = []
    owners: dict[str, str] = {}
    for name, provider in routes.items():
        for router in provider.routers():
            routers.append(router)
            for route in router.routes:
                for method in getattr(route, "methods", None) or ():
                    address = f"{method} {getattr(route, 'path', '')}"
                    if owners.setdefault(address, name) != name:
                        raise ConfigurationError(
                            f"The routes {owners[address]!r} and {name!r} both serve {address}. "
                            "Leave one out with --disable-routes."
                        )
    return routers
