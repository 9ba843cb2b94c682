"""The suite for `Routes`, which belongs with those of `graftwork.testing`. It also needs httpx."""

import pkgutil
import re
from collections.abc import Iterator, Mapping
from typing import Any

import pytest
from fastapi.testclient import TestClient

from graftwork.testing import Contract
from graftwork_server.app import create_app
from graftwork_server.contract import DEFAULT_ROUTES, Routes, RoutesContext
from graftwork_server.options import ServerOptions
from graftwork_server.service import Service

__all__ = ["RoutesContract"]

_KEY = "admin"
_BAD_BODIES = (b"", b"{", b"\xff", b"null", b"[]", b"{}", b'"text"')


class RoutesContract(Contract):
    """The engine is still loading, unless a test attaches one to `service`."""

    kind = "routes"

    def _engine_options(self) -> Mapping[str, Any]:
        return {}  # Those of routes are the server's.

    @pytest.fixture
    def service(self) -> Service:
        """It has an admin key."""
        return Service(ServerOptions(admin_api_key=_KEY))

    @pytest.fixture
    def routes(self, service: Service) -> Routes:
        """The provider."""
        return self._routes(self.provider, service)

    @pytest.fixture
    def client(self, routes: Routes, service: Service) -> Iterator[TestClient]:
        """Of a server with these routes alone. It has the admin key."""
        app, headers = (
            create_app(service, {self.provider: routes}),
            {"Authorization": f"Bearer {_KEY}"},
        )
        with TestClient(app, headers=headers, raise_server_exceptions=False) as client:
            yield client

    def test_it_can_be_served_beside_the_default_routes(self, service: Service) -> None:
        installed = [
            name for name in DEFAULT_ROUTES if self.engine_setup.registry.find("routes", name)
        ]
        create_app(service, {n: self._routes(n, service) for n in (self.provider, *installed)})

    def test_other_requests_pass_its_middleware_or_are_refused(self, client: TestClient) -> None:
        assert 400 <= client.get("/no/such/route").status_code < 500

    def test_no_bad_body_is_the_servers_fault(self, routes: Routes, client: TestClient) -> None:
        for route in (route for router in routes.routers() for route in router.routes):
            path = re.sub(r"\{.*?\}", "0", getattr(route, "path", ""))
            for method in getattr(route, "methods", None) or ():
                for body in _BAD_BODIES:
                    response = client.request(method, path, content=body)
                    assert response.status_code != 500, f"{method} {path} fails on {body!r}."

    def _routes(self, name: str, service: Service) -> Routes:
        record = self.engine_setup.lookup(self.kind, name).provider
        target = record.target
        factory = pkgutil.resolve_name(target) if isinstance(target, str) else target
        settings = self.options if name == self.provider else {}
        context = RoutesContext(
            service=service,
            options=record.options and record.options(**settings),
            build=lambda other: self._routes(other, service),
        )
        routes: Routes = factory(context)
        return routes
