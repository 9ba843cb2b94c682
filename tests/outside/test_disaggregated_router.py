"""A prefill and a decode server behind the real sglang-router, with each transfer.

NIXL and Mooncake listen on every interface, so everything runs in a network namespace that has
nothing but loopback.
"""

import ctypes.util
import os
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from tests.support.disaggregation import REQUESTS, assert_same_answers
from tests.support.engines import wait_until
from tests.support.namespaces import loopback_only
from tests.support.outside_tools import tool, tool_environment
from tests.support.servers import serve_here

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]

PREFILL_PORT, DECODE_PORT, ROUTER_PORT, BOOTSTRAP_PORT = 30001, 30002, 30000, 8998
ROOT = Path(__file__).parents[2]


def environment_with(transfer, folder):
    """The library comes from its own environment, and our plugin for it from this checkout."""
    variables = os.environ | {"GRAFTWORK_CLUSTER_SECRET": "known to these two servers"}
    if transfer == "zmq":
        return variables
    if transfer == "mooncake" and not ctypes.util.find_library("ibverbs"):
        pytest.skip("Mooncake needs libibverbs (Debian's libibverbs1).")
    [library] = tool(transfer).parent.glob("lib/*/site-packages")
    module = f"graftwork_distributed_{transfer}"
    (record := folder / f"{module}-0.dist-info").mkdir()
    (record / "METADATA").write_text(f"Name: {module.replace('_', '-')}\nVersion: 0\n")
    (record / "entry_points.txt").write_text(f"[graftwork]\ndistributed-{transfer} = {module}\n")
    paths = [variables.get("PYTHONPATH"), ROOT / "plugins/distributed" / transfer, folder, library]
    return variables | {"PYTHONPATH": os.pathsep.join(str(path) for path in paths if path)}


def wait_for(process, condition):
    def holds():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return condition()

    wait_until(holds, 300)


def state(client):
    return client.get("/server_info").json()["internal_states"][0]


@pytest.fixture(scope="module")
def alone(tiny_llama):
    with serve_here(tiny_llama, max_total_tokens=2048) as server:
        yield server.http


@pytest.mark.parametrize("transfer", ["zmq", "nixl", "mooncake"])
def test_the_router_gives_a_single_servers_output(tiny_llama, alone, tmp_path, transfer):
    variables, launcher = environment_with(transfer, tmp_path), tool("router") / "python"
    serve = [sys.executable, "-m", "graftwork", "serve", "--model", tiny_llama, "--device=cpu"]
    serve += ["--max-total-tokens=2048", "--disaggregation-transfer-backend", transfer]
    serve += ["--log-level=warning"]
    route = f"""-m sglang_router.launch_router --pd-disaggregation --policy round_robin
        --prefill http://127.0.0.1:{PREFILL_PORT} {BOOTSTRAP_PORT}
        --decode http://127.0.0.1:{DECODE_PORT} --host 127.0.0.1 --port {ROUTER_PORT}
        --prometheus-host 127.0.0.1 --log-level warn --disable-retries"""
    with loopback_only() as host:
        ports = {"prefill": PREFILL_PORT, "decode": DECODE_PORT}
        servers = [
            host.start(*serve, "--disaggregation-mode", role, "--port", port, env=variables)
            for role, port in ports.items()
        ]
        prefill, decode = clients = [host.client(port) for port in ports.values()]
        for server, client in zip(servers, clients, strict=True):
            wait_for(server, lambda client=client: client.get("/health").status_code == 200)
        router = host.start(launcher, *route.split(), cwd=tmp_path, env=tool_environment())
        front = host.client(ROUTER_PORT)

        def has_both():
            return sum(one["is_healthy"] for one in front.get("/workers").json()["workers"]) == 2

        wait_for(router, has_both)
        assert_same_answers(front, alone, REQUESTS)
        for client in clients:
            assert client.get("/server_info").json()["disaggregation_transfer_backend"] == transfer
            assert state(client)["num_transferred_pages"] > 30
            assert state(client)["num_used_pages"] == state(client)["num_open_transfers"] == 0

        call = {"bootstrap_host": "127.0.0.1", "bootstrap_room": 1, **REQUESTS[0][1]}
        servers[0].terminate()
        assert servers[0].wait(60) == 0
        lost = decode.post("/generate", json=call)
        assert (lost.status_code, "There is no prefill server" in lost.text) == (500, True)
        servers[0] = host.start(*servers[0].args[servers[0].args.index(serve[0]) :], env=variables)
        wait_for(servers[0], lambda: prefill.get("/health").status_code == 200)
        wait_for(router, has_both)
        assert_same_answers(front, alone, REQUESTS[:2])
        for server in servers:
            server.terminate()
        assert [server.wait(60) for server in servers] == [0, 0]


@pytest.mark.parametrize("transfer", ["nixl", "mooncake"])
def test_the_transfer_passes_the_contract(tmp_path, transfer):
    suite = tmp_path / "test_contract.py"
    suite.write_text(
        "from graftwork.testing import TransferContract\n"
        f"class TestIt(TransferContract):\n    provider = {transfer!r}\n"
    )
    variables = environment_with(transfer, tmp_path)
    with loopback_only() as host:
        # Any process that has made a NIXL 1.5.2 agent may crash while it unloads its libraries.
        script = "import os, sys, pytest; os._exit(pytest.main(sys.argv[1:]))"
        command = [sys.executable, "-u", "-c", script, "-q", "--tb=short", suite]
        summary = host.run(*command, cwd=tmp_path, env=variables, timeout=900)
    assert " passed" in summary
    assert "skipped" not in summary


def test_without_a_secret_nothing_leaves_loopback(tmp_path):
    script = """
import time, numpy
from graftwork.api import ConfigurationError, Half, Meeting, TransferContext
from graftwork_distributed_zmq.transfer import LinkedTransfer
given = dict(buffer=numpy.zeros(8, "B"), host="0.0.0.0", port=0, timeout=5)
try:
    LinkedTransfer(TransferContext(role="prefill", **given))
except ConfigurationError as error:
    print(error)
decode = LinkedTransfer(TransferContext(role="decode", **given))
decode.open(Half(request_id="a", meeting=Meeting(host="192.0.2.1", port=8998, room=1), size=8))
while not (events := decode.poll()):
    time.sleep(0.01)
print(events[0].setback)
decode.close()
"""
    with loopback_only() as host:
        variables = os.environ | {"GRAFTWORK_CLUSTER_SECRET": ""}
        listening, connecting = host.run(sys.executable, "-c", script, env=variables).splitlines()
    assert "Set GRAFTWORK_CLUSTER_SECRET" in listening
    assert "'invalid', message='bootstrap_host must be a loopback address" in connecting
