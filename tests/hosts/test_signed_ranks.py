"""What ranks on different nodes accept from each other. They are threads here."""

import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from torch import distributed

from graftwork.api import EngineError, Rendezvous
from graftwork.ranks.channel import AlteredMessage, Channel
from graftwork.ranks.collectives import Outbox
from graftwork.ranks.messages import Load

ORDER = Load("key", "/adapters/one")


def on_each(work, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return [pool.submit(work, item) for item in items]


def meet(*keys):
    store = distributed.HashStore()

    def join(rank):
        rendezvous = Rendezvous(store=store, address="127.0.0.1", key=keys[rank])
        return Channel(rendezvous, rank, len(keys), "test")

    return on_each(join, range(len(keys)))


def listeners():
    return {one.laddr for one in psutil.Process().net_connections() if one.status == "LISTEN"}


@pytest.fixture
def channels():
    return [future.result() for future in meet(*[b"key"] * 3)]


def assert_all_are_in_step(channels):
    leader, *others = channels
    long = Load("key", "x" * 10_000)
    leader.send(ORDER, [2])
    leader.send(long)
    assert [others[1].receive(), *(one.receive() for one in others)] == [ORDER, long, long]
    others[0].report("done")
    assert leader.take_report(1) == "done"
    least = on_each(lambda one: one.least([one.rank, -one.rank]), channels)
    assert [future.result() for future in least] == [[0, -2]] * 3


def test_a_rank_with_another_key_ends_the_group_before_any_plan():
    for future in meet(b"key", b"key", b"another"):
        with pytest.raises(EngineError, match="lacks this engine's key"):
            future.result()


def test_probes_of_the_ranks_ports_harm_no_one():
    before = listeners()
    channels = [future.result() for future in meet(*[b"key"] * 3)]
    ours = listeners() - before
    assert len(ours) == 3
    for address in ours:
        with socket.create_connection(address) as probe:
            probe.sendall(b"GET /health HTTP/1.1\r\n\r\n")
    assert_all_are_in_step(channels)


def test_a_damaged_order_is_not_obeyed(channels, monkeypatch):
    def damage(outbox, piece, send=Outbox.send):
        piece[bytes(piece.tolist()).index(b"one")] += 1
        send(outbox, piece)

    monkeypatch.setattr(Outbox, "send", damage)
    channels[0].send(ORDER, [1])
    with pytest.raises(AlteredMessage):
        channels[1].receive()


def test_a_repeated_order_is_not_obeyed(channels, monkeypatch):
    def repeat(outbox, piece, send=Outbox.send):
        send(outbox, piece)
        send(outbox, piece)

    monkeypatch.setattr(Outbox, "send", repeat)
    channels[0].send(ORDER, [1])
    assert channels[1].receive() == ORDER
    with pytest.raises(AlteredMessage):
        channels[1].receive()
