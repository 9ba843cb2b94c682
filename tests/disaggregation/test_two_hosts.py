"""The servers on two network namespaces, as they would be on two machines."""

import os
import sys
from contextlib import suppress

import httpx
import pytest

from tests.support.disaggregation import REQUESTS, assert_same_answers
from tests.support.engines import wait_until
from tests.support.namespaces import joined_pair
from tests.support.servers import serve_here

pytestmark = [pytest.mark.full, pytest.mark.timeout(600)]


def test_two_hosts_serve_until_the_link_is_cut(tiny_llama):
    variables = os.environ | {"GRAFTWORK_CLUSTER_SECRET": "known to these two hosts"}
    graftwork = [sys.executable, "-m", "graftwork"]
    serve = [*graftwork, "serve", "--model", tiny_llama, "--device=cpu", "--in-process"]
    serve += ["--max-total-tokens=1024", "--log-level=warning", "--disaggregation-mode"]
    with joined_pair() as (far, near), serve_here(tiny_llama, max_total_tokens=1024) as alone:
        far.start(*serve, "prefill", "--host", far.address, "--port=30001", env=variables)
        near.start(*serve, "decode", "--port=30002", env=variables)
        urls = f"--prefill http://{far.address}:30001 --decode http://127.0.0.1:30002"
        near.start(*graftwork, "proxy", *urls.split())
        proxy, decode = near.client(30000), near.client(30002)

        def is_ready():
            with suppress(httpx.TransportError):
                return proxy.get("/health").status_code == 200

        wait_until(is_ready, 300)
        assert_same_answers(proxy, alone.http, REQUESTS[:4])
        assert far.listeners() == {(far.address, 30001), (far.address, 8998)}
        assert near.listeners() == {("127.0.0.1", 30000), ("127.0.0.1", 30002)}

        far.cut()
        call = {"bootstrap_host": far.address, "bootstrap_room": 1, **REQUESTS[0][1]}
        lost = decode.post("/generate", json=call, timeout=20)
        assert (lost.status_code, f"prefill server at {far.address}" in lost.text) == (500, True)
        assert decode.get("/health_generate").status_code == 200
