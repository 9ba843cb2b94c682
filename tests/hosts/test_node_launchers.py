"""The launchers that span nodes, and whom node 0 lets in."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from datetime import timedelta

import pytest

from graftwork import testing
from graftwork.api import ConfigurationError, EngineError, Node
from graftwork_distributed_nodes.calling import call, join
from graftwork_distributed_nodes.hub import Hub
from graftwork_distributed_nodes.messages import JoinAsNode, UseStore
from graftwork_distributed_nodes.store import WireStore
from graftwork_distributed_nodes.wire import Wire, WrongSecret
from tests.support.engines import wait_until
from tests.support.nodes import SECRET
from tests.support.processes import free_port


class TestTcp(testing.NodeLauncherContract):
    provider = "tcp"

    @property
    def options(self):
        return {"dist_init_addr": f"localhost:{free_port()}"}


class TestTorchrun(testing.NodeLauncherContract):
    provider = "torchrun"

    @pytest.fixture(autouse=True)
    def master(self, monkeypatch):
        monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
        monkeypatch.setenv("MASTER_PORT", str(free_port()))


@pytest.fixture
def hub():
    with closing(Hub(("127.0.0.1", 0), count=3, silence=10)) as hub:
        yield hub


def come(hub, rank, count=3, timeout=60):
    return join(lambda: hub.address, Node(rank=rank, count=count), timeout, silence=10)[0]


def assert_all_can_meet(hub):
    with ThreadPoolExecutor() as pool, ExitStack() as cleanup:
        coming = [pool.submit(come, hub, rank) for rank in (1, 2)]
        wires = {rank: cleanup.enter_context(closing(w)) for rank, w in hub.gather(60).items()}
        for rank, future in enumerate(coming, 1):
            cleanup.enter_context(closing(future.result())).send(rank)
            assert wires[rank].receive(int) == rank


@pytest.mark.parametrize("other", ["another", ""])
def test_another_secret_is_refused_and_harms_no_one(hub, monkeypatch, caplog, other):
    caplog.set_level("WARNING", "graftwork")
    monkeypatch.setenv("GRAFTWORK_CLUSTER_SECRET", other)
    with pytest.raises(ConfigurationError, match=r"another secret.*GRAFTWORK_CLUSTER_SECRET"):
        come(hub, 1)
    with pytest.raises(WrongSecret):
        call(hub.address)  # As a rank does, for the store.
    monkeypatch.setenv("GRAFTWORK_CLUSTER_SECRET", f"{SECRET}\n")
    assert_all_can_meet(hub)
    assert "127.0.0.1 has another GRAFTWORK_CLUSTER_SECRET" in caplog.text


def test_probes_of_the_port_harm_no_one(hub):
    socket.create_connection(hub.address).close()
    with socket.create_connection(hub.address), socket.create_connection(hub.address) as http:
        http.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert_all_can_meet(hub)


def test_a_timeout_tells_every_node_who_is_missing_and_why(hub):
    with pytest.raises(ConfigurationError, match="nnodes is 3 on node 0 and 4 on node 2"):
        come(hub, 2, count=4)
    message = r"Node 2 of 3 did not come .* dist_timeout \(0.3 s\).*nnodes is 3"
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(come, hub, 1)
        wait_until(lambda: hub._waiting)
        with pytest.raises(EngineError, match=message):
            hub.gather(0.3)
        with pytest.raises(EngineError, match=message):
            waiting.result()


def test_a_seat_is_taken_once_and_is_free_again_when_its_node_has_gone(hub):
    with closing(call(hub.address)) as first:
        first.send(JoinAsNode(1, 3))
        wait_until(lambda: hub._waiting)
        with pytest.raises(ConfigurationError, match="Another node has node_rank=1"):
            come(hub, 1)
    assert_all_can_meet(hub)
    with pytest.raises(EngineError, match="already has all its nodes"):
        come(hub, 1, timeout=0.1)


def test_the_address_of_something_else_is_named():
    def greet():
        with listener.accept()[0] as connection, suppress(OSError):
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            while connection.recv(1024):
                pass

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=greet).start()
        with pytest.raises(ConfigurationError, match="is not node 0"):
            join(listener.getsockname, Node(rank=1, count=2), 60, silence=10)


class Tapped:
    """A socket that keeps what it sends, and may spoil it."""

    def __init__(self, connection):
        self.sent, self.change, self._connection = b"", lambda data: data, connection

    def sendall(self, data):
        self.sent += data
        self._connection.sendall(self.change(data))

    def __getattr__(self, name):
        return getattr(self._connection, name)


@pytest.fixture
def ends():
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        taps = (
            Tapped(socket.create_connection(listener.getsockname())),
            Tapped(listener.accept()[0]),
        )
        answering = pool.submit(Wire, taps[1], SECRET.encode(), is_caller=False)
        caller = Wire(taps[0], SECRET.encode(), is_caller=True)
        with closing(caller), closing(answering.result()) as answerer:
            yield caller, answerer, taps


def test_the_secret_never_travels(ends):
    caller, answerer, taps = ends
    caller.send("plain")
    assert answerer.receive(str) == "plain"
    assert b"plain" in taps[0].sent
    assert SECRET.encode() not in taps[0].sent + taps[1].sent


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda data: data[:-1] + b"!", "altered"),
        (lambda data: data * 2, "altered"),
        (lambda data: b"\xff" + data[1:], "too long"),
    ],
    ids=["changed", "repeated", "oversized"],
)
def test_a_damaged_message_ends_the_wire(ends, change, complaint):
    caller, answerer, taps = ends
    taps[0].change = change
    caller.send("plain")
    with pytest.raises(ConnectionError, match=complaint):
        [answerer.receive(str) for _ in range(2)]


def test_the_store_answers_as_torchs_own_does(hub):
    from torch import distributed

    def exercise(inner):
        store = distributed.PrefixStore("prefix", inner)  # So that the calls come from C++.
        store.set("set", b"\0\xff")
        answers = [store.get("set"), store.check(["set"]), store.check(["set", "absent"])]
        answers += [store.add("count", 3), store.add("count", -1), store.get("count")]
        swaps = [("x", "lost"), ("", "first"), ("", "second"), ("first", "third")]
        answers += [store.compare_set("swap", *swap) for swap in swaps]
        answers += [store.delete_key("set"), store.delete_key("set")]
        store.wait(["swap"])
        with pytest.raises(RuntimeError):
            store.wait(["set"], timedelta(seconds=0.01))
        return answers

    with closing(call(hub.address)) as wire:
        wire.send(UseStore())
        assert exercise(WireStore(wire, 60)) == exercise(distributed.HashStore())
