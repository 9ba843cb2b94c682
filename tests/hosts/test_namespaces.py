"""The stand-ins for hosts are as isolated as the tests that use them assume."""

import json
import subprocess
import sys

import pytest

from tests.support.namespaces import LINK, joined_pair, loopback_only

pytestmark = pytest.mark.full


def interfaces(namespace):
    return {one["ifname"] for one in json.loads(namespace.run("ip", "-json", "link", "show", "up"))}


def serve_files(namespace, address, directory):
    command = [sys.executable, "-u", "-m", "http.server", "-b", address, "-d", directory, 8000]
    server = namespace.start(*command, stdout=subprocess.PIPE)
    assert server.stdout.readline()
    return server


def test_a_lone_namespace_has_only_loopback_and_ends_its_processes(tmp_path):
    (tmp_path / "page").write_text("inside")
    with loopback_only() as namespace:
        assert interfaces(namespace) == {"lo"}
        server = serve_files(namespace, "127.0.0.1", tmp_path)
        assert namespace.client(8000).get("/page").text == "inside"
        assert namespace.listeners() == {("127.0.0.1", 8000)}
        assert [one.pid for one in namespace.processes()] == [server.pid]
    assert server.poll() is not None


def test_a_pair_reach_each_other_until_they_are_cut(tmp_path):
    with joined_pair() as (first, second):
        assert interfaces(first) == interfaces(second) == {"lo", LINK}
        assert "default" not in first.run("ip", "route") + second.run("ip", "route")
        serve_files(first, first.address, tmp_path)
        connect = f"import socket; socket.create_connection(({first.address!r}, 8000), 0.5)"
        second.run(sys.executable, "-c", connect)
        first.cut()
        with pytest.raises(AssertionError, match="timed out"):
            second.run(sys.executable, "-c", connect)
