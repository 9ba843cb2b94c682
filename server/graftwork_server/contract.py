"""The contract for a set of HTTP routes."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any

from fastapi import APIRouter
from starlette.types import ASGIApp

from graftwork.api import CommandContext, Context
from graftwork_server.service import Service

DEFAULT_ROUTES = ("openai", "sglang", "responses", "anthropic")


def default_routes(context: CommandContext) -> list[str]:
    """The names of the sets that are served without being asked for, if they are installed."""
    return [name for name in DEFAULT_ROUTES if name in context.installed("routes")]


class Access(Enum):
    """Who may call a route. The admin key opens all that the API key does."""

    OPEN = "open"
    """Anyone."""
    API_KEY = "api_key"
    """Whoever has the API key, or anyone if the server has none."""
    STRONGEST_KEY = "strongest_key"
    """As `ADMIN_KEY` if the server has an admin key, else as `API_KEY`."""
    ADMIN_KEY = "admin_key"
    """Whoever has the admin key, and nobody if the server has none."""


class Router(APIRouter):
    """A router with one access level for all its routes. A plain `APIRouter` has `API_KEY`."""

    def __init__(self, access: Access = Access.API_KEY, **settings: Any) -> None:
        super().__init__(**settings)
        self.access = access


@dataclass(frozen=True, kw_only=True)
class RoutesContext(Context):
    service: Service
    """Its engine is still loading when the routes are built."""


class Routes(ABC):
    """What a `graftwork_routes` provider builds, once for each server."""

    def __init__(self, context: RoutesContext) -> None:
        self.context = context

    @abstractmethod
    def routers(self) -> Iterable[APIRouter]:
        """No two routes of a server may have the same method and path."""

    def wrap(self, app: ASGIApp) -> ASGIApp:
        """Put pure ASGI middleware round all routes. It sees requests whose key was accepted."""
        return app
