"""Connections that drop, load, signals and crashes."""

import contextlib
import http.client
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from graftwork.cli import main
from tests.support.engines import wait_until
from tests.support.pacing import SLOW, gated, has_reached
from tests.support.processes import have_ended
from tests.support.servers import READY, Server, read_events

LONG = 4000
LONG_REQUESTS = {
    "/generate": {
        "input_ids": [1],
        "sampling_params": {"max_new_tokens": LONG, "ignore_eos": True},
    },
    "/v1/completions": {"prompt": "Hi", "max_tokens": LONG, "ignore_eos": True},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True},
}
# Sixty-four long samples, one at a time, outlast any test.
ENDLESS = {
    "input_ids": [1],
    "sampling_params": {"max_new_tokens": LONG, "ignore_eos": True, "n": 64},
}


def with_flags(flags):
    return pytest.mark.parametrize("own_server", [flags], indirect=True)


@pytest.fixture
def own_server(request, tmp_path, served_model):
    flags = "--skip-tokenizer-init --max-running-requests 1 --max-total-tokens 5000 --stream-output"
    flags += f" --plugins tests.support.pacing {getattr(request, 'param', '')}"
    with Server(tmp_path, served_model, *flags.split()) as server:
        yield server


@pytest.mark.parametrize("path", LONG_REQUESTS)
@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_ends_a_running_request(server, path, stream):
    with server.send(path, **LONG_REQUESTS[path], **SLOW, stream=stream):
        before = server.wait_for_requests(running=1)
    after = server.wait_for_requests(running=0)
    assert after["num_steps"] - before["num_steps"] < LONG / 4


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_ends_a_queued_request_and_no_other(server, stream):
    body = LONG_REQUESTS["/v1/completions"] | SLOW
    with server.send("/v1/completions", **body, n=4):
        server.wait_for_requests(running=4)
        with server.send("/v1/completions", **body, n=2, stream=stream):
            server.wait_for_requests(running=4, waiting=2)
        assert server.wait_for_requests(running=4, waiting=0)


def test_a_reader_that_stalls_holds_up_nobody_and_gets_merged_chunks(server):
    params = {"max_new_tokens": 600, "ignore_eos": True}
    body = {"input_ids": [1], "sampling_params": params, "return_logprob": True, "stream": True}
    steps = server.state()["num_steps"]
    with server.send("/generate", **body, top_logprobs_num=40) as connection:
        wait_until(lambda: server.state()["num_steps"] >= steps + 600)
        assert server.call("/v1/completions", prompt="Hi", max_tokens=2)["choices"]
        response = http.client.HTTPResponse(connection)
        response.begin()
        text = response.read().decode()
    assert len(read_events(text)[-1]["output_ids"]) == 600
    assert len(text) < 30e6  # All 600 cumulative chunks would be 200 MB.


def test_a_disconnect_in_the_middle_of_a_body(server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"POST /generate HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n{")
    assert server.http.get("/health_generate").status_code == 200


def test_health_with_a_full_queue_and_long_prefills(server, tmp_path):
    with contextlib.ExitStack() as connections:
        connections.callback((go := tmp_path / "go").touch)
        connections.enter_context(server.send("/v1/completions", prompt="Hi", **gated(go)))
        wait_until(lambda: has_reached(go))
        for first in range(40):
            body = {"prompt": [first] * 3000, "max_tokens": 1000, "ignore_eos": True} | SLOW
            connections.enter_context(server.send("/v1/completions", **body, stream=True))
        assert server.http.get("/health").status_code == 200  # The step has not ended.
        go.touch()
        wait_until(lambda: server.state()["num_waiting_reqs"] > 30)
        assert server.http.get("/health_generate").status_code == 200
        assert server.state()["num_waiting_reqs"] > 20


@pytest.mark.full
def test_an_idle_connection_stays_open(server):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        for pause in (0, 62):
            time.sleep(pause)
            connection.request("GET", "/health")
            with connection.getresponse() as response:
                assert response.status == 200


def test_the_only_network_socket_is_the_port_on_loopback(server):
    processes = [psutil.Process(server.process.pid), *server.children()]
    addresses = {tuple(c.laddr) for process in processes for c in process.net_connections("inet")}
    assert len(processes) > 1
    assert addresses == {("127.0.0.1", server.port)}


def test_a_port_in_use_is_found_before_the_model_is_read(server, capsys, tmp_path):
    assert main(["serve", "--model", str(tmp_path / "absent"), "--port", str(server.port)]) == 2
    assert f"Can't listen on 127.0.0.1 port {server.port}" in capsys.readouterr().err


@pytest.mark.parametrize("host", ["", "é" * 100])
def test_a_host_that_is_no_name_gives_one_message(capsys, tiny_llama, host):
    assert main(["serve", "--model", tiny_llama, "--port", "0", "--host", host]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert "--host" in message


def test_a_bad_model_gives_one_message(tmp_path):
    with Server(tmp_path, str(tmp_path / "absent")) as server:
        assert server.process.wait(240) == 2
    assert "absent" in server.log.splitlines()[-1]
    assert "Traceback" not in server.log


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@with_flags("--sampling-backend never_built")
def test_a_signal_during_start_up(own_server, number):
    server = own_server.connect()
    children = wait_until(server.children)
    assert server.http.get("/health").status_code == 503
    assert server.http.get("/v1/models").json()["code"] == 503
    os.killpg(server.process.pid, number)  # To the whole group, as a terminal does.
    assert server.process.wait(60) == 0
    wait_until(lambda: have_ended(children))
    assert READY not in server.log
    assert "Traceback" not in server.log


@with_flags("--drain-timeout 2")
def test_sigterm_ends_requests_in_flight_properly(own_server):
    server = own_server.ready()
    children = server.children()
    assert "tokenizer" in server.post("/v1/completions", prompt="Hi").json()["message"]
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(server.call, "/generate", **ENDLESS, stream=True)
        wait_until(lambda: server.state()["num_running_reqs"])
        steps = server.state()["num_steps"]
        server.process.terminate()
        tokens = sum(len(chunk["output_ids"]) for chunk in answer.result())
        assert tokens > steps + 100  # It went on while the server drained.
        assert answer.result()[-1]["meta_info"]["finish_reason"]["type"] == "abort"
    assert server.process.wait(60) == 0
    assert have_ended(children)
    assert "Traceback" not in server.log


@with_flags("--drain-timeout 600")
def test_a_second_signal_skips_the_wait(own_server):
    server = own_server.ready()
    children = server.children()
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(server.post, "/generate", **ENDLESS, **SLOW)
        wait_until(lambda: server.state()["num_running_reqs"])
        server.process.send_signal(signal.SIGINT)
        wait_until(lambda: "Shutting down" in server.log)
        server.process.send_signal(signal.SIGINT)
        assert "shut down" in answer.result().json()["message"]
    assert server.process.wait(60) == 0
    assert have_ended(children)
    assert "Traceback" not in server.log


def test_sigkill_leaves_no_orphan(own_server):
    children = own_server.ready().children()
    assert children
    own_server.process.kill()
    wait_until(lambda: have_ended(children))


def test_when_the_engine_dies_requests_fail_and_the_server_exits(own_server):
    server = own_server.ready()
    with ThreadPoolExecutor() as pool:
        streamed = pool.submit(server.post, "/generate", **ENDLESS, **SLOW, stream=True)
        whole = pool.submit(server.post, "/generate", **ENDLESS, **SLOW)
        wait_until(lambda: server.state()["num_waiting_reqs"] > 64)
        for child in server.children():
            child.kill()
        assert read_events(streamed.result().text)[-1]["error"]["code"] == 500
        assert (whole.result().status_code, whole.result().json()["code"]) == (500, 500)
    assert server.process.wait(60) == 1
