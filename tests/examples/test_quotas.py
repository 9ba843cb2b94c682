from types import SimpleNamespace

import pytest

from examples.plugins import quotas
from graftwork import testing
from graftwork.api import IncomingRequest
from graftwork_server.routes.native import NativeRoutes
from tests.support.engines import GREEDY
from tests.support.servers import serve_here


@pytest.mark.full
class TestLabel(testing.MiddlewareContract):
    provider = "quotas"
    plugins = [quotas]
    examples = [IncomingRequest(prompt="Hello", headers={"x-tenant": "a"})]


@pytest.mark.full
class TestLedger(testing.ObserverContract):
    provider = "quotas"
    plugins = [quotas]


@pytest.fixture(scope="module")
def server(tiny_llama):
    options = {"enable_quotas": True, "quota_tokens": 60, "max_total_tokens": 4096, "page_size": 4}
    routes = NativeRoutes, quotas.QuotaRoutes
    with serve_here(tiny_llama, routes=routes, plugins=[quotas], **options) as server:
        yield server


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(now=15.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(quotas, "time", clock)
    return clock


def generate(server, tenant, **more):
    body = {"input_ids": list(range(33)), "sampling_params": GREEDY} | more
    return server.http.post("/generate", json=body, headers={"x-tenant": tenant} if tenant else {})


def quota(server, tenant):
    return server.http.get("/quota", headers={"x-tenant": tenant}).json()


def test_a_tenant_is_refused_alone_and_until_the_next_period(server, clock):
    assert generate(server, "a", metadata={"tenant": "b"}).status_code == 200
    assert quota(server, "a") == {"tokens_left": 60 - 33 - 8, "seconds_left": 45}
    assert quota(server, "b")["tokens_left"] == 60
    assert generate(server, "a").status_code == 200
    refused = generate(server, "a")
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "45")
    assert generate(server, "b").status_code == 200
    clock.now += 45
    assert generate(server, "a").status_code == 200
    assert quota(server, "a") == {"tokens_left": 19, "seconds_left": 60}


def test_tenants_share_no_prefix(server):
    cached = [generate(server, t).json()["meta_info"]["cached_tokens"] for t in "cdc"]
    assert cached == [0, 0, 32]


def test_a_request_needs_a_tenant_but_a_probe_does_not(server):
    refused = generate(server, None)
    assert refused.status_code == 400
    assert "Send the header x-tenant." in refused.text
    assert server.http.get("/health_generate").status_code == 200
