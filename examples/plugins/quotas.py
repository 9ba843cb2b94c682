"""A route with middleware: each tenant may use so many tokens a period, and can ask what is left.

The tenant is the header `x-tenant`, which a gateway in front of the server must set. One flag turns
on three providers: engine middleware labels each request, an observer counts its tokens when it
ends, and the routes answer `GET /quota`, and 429 to a tenant that has none left.
"""

import math
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, cast

from fastapi import APIRouter, Header, HTTPException
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from graftwork.api import (
    IncomingRequest,
    Middleware,
    Observer,
    ObserverContext,
    Provider,
    RequestError,
    RequestRecord,
    hookimpl,
    option,
)
from graftwork_server.api import Routes, error_response


@dataclass(frozen=True)
class QuotaOptions:
    """Quotas."""

    enable_quotas: bool = option(False, "Limit the tokens of each x-tenant.")
    quota_tokens: int = option(100_000, "Prompt and output tokens in a period.", minimum=1)
    quota_seconds: int = option(60, "The length of a period.", minimum=1)


quotas = partial(Provider, "quotas", options=QuotaOptions, selected_by="enable_quotas")


@hookimpl
def graftwork_middleware() -> Iterator[Provider]:
    yield quotas(Label, summary="Labels each request with its x-tenant")


@hookimpl
def graftwork_observers() -> Iterator[Provider]:
    yield quotas(Ledger, summary="Counts each tenant's tokens")


@hookimpl
def graftwork_routes() -> Iterator[Provider]:
    yield quotas(QuotaRoutes, summary="GET /quota, and 429 once it is used up")


class Label(Middleware):
    def process(self, request: IncomingRequest) -> IncomingRequest:
        if not (tenant := request.headers.get("x-tenant")):
            raise RequestError("Send the header x-tenant.")
        # The salt keeps one tenant from learning another's prompts by timing the cache.
        return replace(request, metadata={**request.metadata, "tenant": tenant}, cache_salt=tenant)


class Ledger(Observer):
    def __init__(self, context: ObserverContext) -> None:
        super().__init__(context)
        self._period, self._used = 0, Counter[str]()

    def request_ended(self, request: RequestRecord) -> None:
        if (period := self._now()[0]) != self._period:
            self._used, self._period = Counter(), period
        tenant = request.metadata.get("tenant", "")
        self._used[tenant] += len(request.prompt_ids) + len(request.output_ids)

    def balance(self, tenant: str) -> dict[str, int]:
        """This only reads, so it needs no lock against the thread that counts."""
        period, seconds_left = self._now()
        used = self._used[tenant] if period == self._period else 0
        left = max(0, self.context.options.quota_tokens - used)
        return {"tokens_left": left, "seconds_left": seconds_left}

    def _now(self) -> tuple[int, int]:
        length = self.context.options.quota_seconds
        period, elapsed = divmod(time.monotonic(), length)
        return int(period), math.ceil(length - elapsed)


class QuotaRoutes(Routes):
    def routers(self) -> Iterator[APIRouter]:
        router = APIRouter()  # Its routes need the API key, if the server has one.

        @router.get("/quota")
        async def quota(x_tenant: Annotated[str, Header()]) -> dict[str, int]:
            return self._balance(x_tenant)

        yield router

    def wrap(self, app: ASGIApp) -> ASGIApp:
        async def limited(scope: Scope, receive: Receive, send: Send) -> None:
            answer = app
            if (
                scope["type"] == "http"
                and scope["method"] != "GET"
                and self.context.service.is_ready
            ):
                balance = self._balance(Headers(scope=scope).get("x-tenant", ""))
                if not balance["tokens_left"]:
                    retry = {"Retry-After": str(balance["seconds_left"])}
                    answer = error_response(HTTPException(429, "The quota is used up.", retry))
            await answer(scope, receive, send)

        return limited

    def _balance(self, tenant: str) -> dict[str, int]:
        return cast(Ledger, self.context.service.engine.observers["quotas"]).balance(tenant)
