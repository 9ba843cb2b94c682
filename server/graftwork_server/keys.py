"""Checks each request's key before any route or plugin middleware sees it."""

import hashlib
import hmac
from collections.abc import Iterable

from fastapi import APIRouter, HTTPException, Response
from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

from graftwork_server.contract import Access, Router
from graftwork_server.errors import error_response
from graftwork_server.options import ServerOptions
from graftwork_server.responses import Json


class KeyCheck:
    """Middleware. A path that no router claims needs the API key, like any other."""

    def __init__(self, app: ASGIApp, routers: Iterable[APIRouter], options: ServerOptions) -> None:
        self._app = app
        self._routes = [
            (route, router.access if isinstance(router, Router) else Access.API_KEY)
            for router in routers
            for route in router.routes
        ]
        self._api_key = _digest(options.api_key.encode()) if options.api_key else None
        self._admin_key = _digest(options.admin_api_key.encode()) if options.admin_api_key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] != "lifespan" else None
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        access = self._access(scope)
        if access is Access.STRONGEST_KEY:
            access = Access.ADMIN_KEY if self._admin_key else Access.API_KEY
        if access is Access.OPEN or (access is Access.API_KEY and not self._api_key):
            return None
        if access is Access.ADMIN_KEY and not self._admin_key:
            reason = "This route is off. Start the server with --admin-api-key, and send that key."
            return error_response(HTTPException(403, reason))
        accepted = (self._admin_key, self._api_key if access is Access.API_KEY else None)
        if any(hmac.compare_digest(a, b) for a in _sent_keys(scope) for b in accepted if b):
            return None
        return Json({"error": "Unauthorized"}, 401, {"www-authenticate": "Bearer"})

    def _access(self, scope: Scope) -> Access:
        """That of the first route that matches, which is the one that will answer."""
        for route, access in self._routes:
            if route.matches(dict(scope))[0] is Match.FULL:
                return access
        return Access.API_KEY


def _sent_keys(scope: Scope) -> list[bytes]:
    headers = dict(scope["headers"])
    scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
    keys = (bearer if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b""))
    return [_digest(key.strip()) for key in keys if key]


def _digest(key: bytes) -> bytes:
    """Digests have one length, so that comparing them doesn't reveal even that of a key."""
    return hashlib.sha256(key).digest()
