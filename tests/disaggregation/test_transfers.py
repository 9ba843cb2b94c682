"""The transfers of the default install, and the guards on their link."""

import runpy
import socket
import sys
import threading
from contextlib import ExitStack
from unittest.mock import Mock

import numpy as np
import psutil
import pytest

from graftwork.api import ConfigurationError, Grant, Half, Meeting, TransferContext
from graftwork.testing import TransferContract
from graftwork_distributed_mooncake import MooncakeOptions
from graftwork_distributed_zmq import _messages
from graftwork_distributed_zmq.transfer import LinkedTransfer
from tests.support.engines import wait_until

VARIABLE = "GRAFTWORK_CLUSTER_SECRET"
SECRET = "a long and random text, in real life"


@pytest.fixture(autouse=True)
def _no_secret(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)


class TestZmq(TransferContract):
    provider = "zmq"


class TestFake(TransferContract):
    provider = "fake"


@pytest.mark.full
class TestZmqWithASecret(TransferContract):
    provider = "zmq"

    @pytest.fixture(autouse=True)
    def _secret(self, monkeypatch, _no_secret):
        monkeypatch.setenv(VARIABLE, SECRET)


@pytest.fixture
def build(monkeypatch):
    def build(role, secret="", kind=LinkedTransfer, **fields):
        monkeypatch.setenv(VARIABLE, secret)
        defaults = {"host": "127.0.0.1", "port": 0, "timeout": 30}
        context = TransferContext(role=role, buffer=np.zeros(4096, np.uint8), **defaults | fields)
        cleanup.callback((transfer := kind(context)).close)
        return transfer

    with ExitStack() as cleanup:
        yield build


def ask(transfer, port, host="127.0.0.1"):
    meeting = Meeting(host=host, port=port, room=1)
    transfer.open(Half(request_id="a", meeting=meeting, size=4096, terms={"the prompt": "private"}))


def event_of(transfer):
    return wait_until(transfer.poll)[0]


def test_it_listens_only_on_the_address_given(build):
    def listeners():
        connections = psutil.Process().net_connections("tcp")
        return {tuple(one.laddr) for one in connections if one.status == "LISTEN"}

    before = listeners()
    prefill, _ = build("prefill", host="127.0.0.2"), build("decode")
    assert listeners() - before == {("127.0.0.2", prefill.port)}
    with pytest.raises(ConfigurationError, match="another disaggregation_host or"):
        build("prefill", host="127.0.0.2", port=prefill.port)


@pytest.mark.parametrize(("ours", "theirs"), [(SECRET, "another"), (SECRET, ""), ("", SECRET)])
def test_servers_with_different_secrets_never_meet(build, ours, theirs):
    prefill, decode = build("prefill", ours), build("decode", theirs)
    ask(prefill, 0)
    ask(decode, prefill.port)
    assert f"{VARIABLE} is the same" in event_of(decode).setback.message
    assert not prefill.poll()


def test_with_a_secret_nothing_crosses_in_the_clear(build):
    prefill, decode, seen = build("prefill", SECRET), build("decode", f"{SECRET}\n"), []

    def pump(source, target):
        while data := source.recv(65536):
            seen.append(data)
            target.sendall(data)

    with socket.create_server(("127.0.0.1", 0)) as tap:
        ask(prefill, 0)
        ask(decode, tap.getsockname()[1])
        with tap.accept()[0] as near, socket.create_connection(("127.0.0.1", prefill.port)) as far:
            pumps = [
                threading.Thread(target=pump, args=ends) for ends in ((near, far), (far, near))
            ]
            for thread in pumps:
                thread.start()
            assert event_of(prefill) == Grant("a", 0)
            prefill.context.buffer[:] = ord("k")
            prefill.send("a", b"private")
            assert event_of(decode) == Grant("a", 0, b"private")
            for end in (near, far):
                end.shutdown(socket.SHUT_RD)
            for thread in pumps:
                thread.join()
    assert decode.context.buffer.tobytes() == b"k" * 4096
    traffic = b"".join(seen)
    assert len(traffic) > 4096
    assert not any(text in traffic for text in (SECRET.encode(), b"private", b"k" * 16))


def test_a_port_without_a_server_fails_at_once_and_a_later_server_is_found(build):
    gone, decode = build("prefill"), build("decode")
    gone.close()
    ask(decode, gone.port, "localhost")
    assert "There is no prefill server at localhost" in event_of(decode).setback.message
    prefill = build("prefill", port=gone.port)
    for transfer in (prefill, decode):
        meeting = Meeting(host="localhost", port=gone.port, room=2)
        transfer.open(Half(request_id="b", meeting=meeting, size=8))
    assert event_of(prefill) == Grant("b", 0)


def test_another_protocol_version_is_named(build, monkeypatch):
    class Newer:
        PROTOCOL = b"graftwork-kv 2"

        def __getattr__(self, name):
            return getattr(_messages, name)

    monkeypatch.setattr("graftwork_distributed_zmq._prefill.wire", Newer())
    prefill, decode = build("prefill"), build("decode")
    ask(decode, prefill.port)
    message = event_of(decode).setback.message
    assert "protocol version: 'graftwork-kv 2' for prefill, 'graftwork-kv 1' for decode" in message


def test_another_transfer_is_named_to_both(build):
    class Other(LinkedTransfer):
        name = "other"

    prefill, decode = build("prefill", kind=Other), build("decode")
    ask(prefill, 0)
    ask(decode, prefill.port)
    expected = "disaggregation_transfer_backend: other for prefill, zmq for decode"
    assert expected in event_of(decode).setback.message
    [outcome] = wait_until(lambda: [e for e in prefill.poll() if not isinstance(e, Grant)])
    assert expected in outcome.setback.message


def test_replicas_need_a_port_that_others_can_count_from(build):
    with pytest.raises(ConfigurationError, match="first of 2 free ones"):
        build("prefill", dp_size=2)


@pytest.mark.parametrize(
    ("devices", "expected"), [(None, ("tcp", "")), ("mlx5_0,mlx5_1", ("rdma", "mlx5_0,mlx5_1"))]
)
def test_mooncake_is_told_of_the_rdma_devices(build, monkeypatch, devices, expected):
    """With a mock of its library, which would listen on every interface and need the devices."""
    engine = Mock(**{"initialize.return_value": 0, "register_memory.return_value": 0})
    monkeypatch.setitem(sys.modules, "mooncake.engine", Mock(TransferEngine=lambda: engine))
    transfer = runpy.run_module("graftwork_distributed_mooncake._transfer")["MooncakeTransfer"]
    options = MooncakeOptions(disaggregation_ib_device=devices)
    build("decode", kind=transfer, options=options)
    engine.initialize.assert_called_once_with("127.0.0.1", "P2PHANDSHAKE", *expected)
    engine.initialize.return_value = -1
    with pytest.raises(ConfigurationError, match="disaggregation_ib_device"):
        build("decode", kind=transfer, options=options)
