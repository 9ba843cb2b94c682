"""The provider of SGLang's own routes."""

from collections.abc import Iterable

from fastapi import APIRouter

from graftwork_server.contract import Routes
from graftwork_server.routes import (
    adapters,
    control,
    encode,
    generate,
    health,
    parsers,
    rollout,
    status,
    weights,
)


class NativeRoutes(Routes):
    def routers(self) -> Iterable[APIRouter]:
        parts = generate, encode, health, status, control, rollout, weights, adapters, parsers
        return [part.router for part in parts]
