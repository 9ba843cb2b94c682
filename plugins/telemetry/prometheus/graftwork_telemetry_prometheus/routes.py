"""`/metrics`, which needs no key."""

from collections.abc import Iterable

from fastapi import APIRouter, HTTPException, Response

from graftwork_server.api import Access, Router, Routes
from graftwork_telemetry_prometheus.observer import Metrics

_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"


class MetricsRoutes(Routes):
    def routers(self) -> Iterable[APIRouter]:
        router = Router(Access.OPEN)

        @router.get("/metrics")
        @router.get("/metrics/")
        def metrics() -> Response:  # Not a coroutine, so that it runs in a thread.
            observer = self.context.service.engine.observers.get("prometheus")
            if not isinstance(observer, Metrics):
                raise HTTPException(404, "No metrics are kept. Add --enable-metrics.")
            return Response(observer.render(), media_type=_TEXT_FORMAT)

        return [router]
