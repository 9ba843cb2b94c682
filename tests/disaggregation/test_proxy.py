"""`graftwork proxy` in front of a prefill server and a decode server."""

import re
import socket
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager

import pytest

from tests.support.disaggregation import DECODE, PREFILL, REQUESTS, assert_same_answers
from tests.support.engines import wait_until
from tests.support.servers import Caller, serve_here

SMALL = {"max_total_tokens": 1024}
NATIVE = {"text": "Grafts take", "sampling_params": {"temperature": 0, "max_new_tokens": 4}}
PROXY = [sys.executable, "-m", "graftwork", "proxy", "--port", "0"]


@contextmanager
def open_proxy(prefill, decode):
    command = [*PROXY, "--prefill", *prefill, "--decode", *decode]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = int(re.search(r":(\d+)$", process.stderr.readline())[1])
            with closing(Caller().open(port)) as caller:
                yield caller
        finally:
            process.terminate()
        assert (process.wait(30), process.stderr.read()) == (0, "")


@pytest.fixture(scope="module")
def servers(tiny_llama):
    with ExitStack() as cleanup:
        yield [
            cleanup.enter_context(serve_here(tiny_llama, **SMALL | role))
            for role in (PREFILL, DECODE)
        ]


@pytest.fixture(scope="module")
def proxy(servers):
    with open_proxy(*([server.url] for server in servers)) as caller:
        yield caller


def wait_for_rest(servers):
    for server in servers:
        server.wait_for_requests(0)
        wait_until(lambda server=server: not server.state()["num_used_pages"])


def test_it_gives_a_single_servers_answers(proxy, servers, tiny_llama):
    with serve_here(tiny_llama, **SMALL) as alone:
        assert_same_answers(proxy.http, alone.http, REQUESTS[:-1])  # The last has a grammar.
    assert all(server.state()["num_transferred_pages"] for server in servers)
    assert [model.id for model in proxy.openai.models.list()] == [tiny_llama]
    assert proxy.http.get("/health").status_code == 200
    wait_for_rest(servers)
    assert proxy.post("/flush_cache").status_code == 200
    assert [server.state()["num_cached_pages"] for server in servers] == [0, 0]
    assert proxy.http.get("/flush_cache").status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_ends_both_halves(proxy, servers, stream):
    params = {"max_new_tokens": 490, "ignore_eos": True, "n": 200}
    with proxy.send("/generate", text="Grafts take", sampling_params=params, stream=stream):
        wait_until(lambda: servers[1].state()["num_running_reqs"])
    wait_for_rest(servers)
    assert len(proxy.call("/generate", **NATIVE)["output_ids"]) == 4


def test_refusals_keep_their_status(proxy, servers):
    for stream in (False, True):
        refused = proxy.post("/v1/completions", prompt="a" * 600, stream=stream)
        assert (refused.status_code, "context length" in refused.text) == (400, True)
    assert proxy.http.post("/generate", content="[1]").status_code == 400
    direct = servers[1].post("/generate", **NATIVE)
    assert (direct.status_code, "graftwork proxy" in direct.text) == (400, True)
    assert [server.http.get("/health_generate").status_code for server in servers] == [200, 200]
    wait_for_rest(servers)


@pytest.mark.parametrize(
    ("method", "path", "size", "status", "way_out"),
    [
        ("POST", "/v1/embeddings", 0, 404, "/v1/chat/completions"),
        ("GET", "/generate", 0, 405, "POST to"),
        ("POST", "/generate", 2**24 + 1, 413, "--max-body-bytes"),
    ],
)
def test_its_own_refusals_name_the_way_out(proxy, method, path, size, status, way_out):
    refused = proxy.http.request(method, path, content=bytes(size))
    assert refused.status_code == status
    assert way_out in refused.json()["message"]


@pytest.mark.full
def test_a_server_that_is_down_or_has_the_wrong_role_is_named(servers):
    prefill, decode = (server.url for server in servers)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = f"http://127.0.0.1:{closed.getsockname()[1]}"
        with open_proxy([down, prefill], [decode]) as proxy:
            answers = [proxy.post("/generate", **NATIVE) for _ in range(3)]
            assert [answer.status_code for answer in answers] == [502, 200, 200]
            assert f"prefill server at {down} can't be reached" in answers[0].text
        with open_proxy([decode], [down]) as proxy:
            assert "--disaggregation-mode prefill" in proxy.post("/generate", **NATIVE).text
            assert proxy.http.get("/health").status_code == 503
    done = subprocess.run([*PROXY, "--prefill", "nowhere"], capture_output=True, text=True)
    assert (done.returncode != 0, "--prefill takes one or more URLs" in done.stderr) == (True, True)
