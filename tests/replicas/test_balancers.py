"""The balancers, and the book-keeping around them, without any process."""

from array import array

import pytest

from graftwork.api import Arrival, Balancer, BalancerContext, ReplicaLoad
from graftwork.registry import Setup
from graftwork.replicas.placement import Placement
from graftwork.testing import BalancerContract
from graftwork.transport.messages import Ending, Progress, RequestSpec

CONTEXT = BalancerContext(num_replicas=3, page_size=16, pool_tokens=1024)


class TestRoundRobin(BalancerContract):
    provider = "round_robin"


class TestTotalRequests(BalancerContract):
    provider = "total_requests"


class TestTotalTokens(BalancerContract):
    provider = "total_tokens"


class TestFollowBootstrapRoom(BalancerContract):
    provider = "follow_bootstrap_room"


class TestPrefixAware(BalancerContract):
    provider = "prefix_aware"


def build(name):
    setup = Setup({"load_balance_method": name, "device": "cpu"})
    return setup.build(setup.choose("balancer"), CONTEXT)


def loads(requests=(0, 0, 0), tokens=(0, 0, 0)):
    pairs = enumerate(zip(requests, tokens, strict=True))
    return [ReplicaLoad(dp_rank=rank, num_requests=r, num_tokens=t) for rank, (r, t) in pairs]


def spec(id_, length=4, **fields):
    return RequestSpec(
        id=id_, token_ids=array("i", [1] * length).tobytes(), max_new_tokens=9, **fields
    )


@pytest.mark.parametrize(
    ("name", "rank"),
    [
        ("auto", 0),
        ("round_robin", 0),
        ("shortest_queue", 1),
        ("total_requests", 1),
        ("minimum_tokens", 2),
        ("total_tokens", 2),
        ("follow_bootstrap_room", 2),
    ],
)
def test_each_of_sglangs_names_goes_by_its_measure(name, rank):
    request = Arrival(token_ids=[1], bootstrap_room=11)
    assert build(name).choose(request, loads((5, 1, 3), (50, 90, 10))) == rank


def test_a_prefix_is_followed_until_its_replica_is_too_busy():
    balancer, prompts = build("prefix_aware"), [[first] * 128 for first in range(3)]
    homes = [balancer.choose(Arrival(token_ids=prompt), loads()) for prompt in prompts]
    assert homes == [0, 1, 2]
    longer = Arrival(token_ids=prompts[1] + [9] * 70)
    assert balancer.choose(longer, loads((0, 2, 0))) == 1
    assert balancer.choose(longer, loads((100, 120, 101))) == 1
    assert balancer.choose(longer, loads((1, 3, 0))) == 2


def test_other_salts_short_matches_and_evicted_prefixes_attract_nothing():
    balancer, prompt, busy = build("prefix_aware"), [5] * 128, loads((1, 0, 0))
    balancer.choose(Arrival(token_ids=prompt), busy[:1])
    assert balancer.choose(Arrival(token_ids=prompt), busy) == 0
    assert balancer.choose(Arrival(token_ids=prompt, namespace="salt"), busy) != 0
    assert balancer.choose(Arrival(token_ids=prompt[:32] + [6] * 900), busy) != 0
    balancer.choose(Arrival(token_ids=[7] * CONTEXT.pool_tokens), busy[:1])
    assert balancer.choose(Arrival(token_ids=prompt), busy) != 0


def test_pinned_requests_and_later_samples_take_no_turn():
    placement = Placement(build("round_robin"), range(3))
    specs = [
        spec("a", family="f"),
        spec("b", dp_rank=2),
        spec("c"),
        spec("d", family="f"),
        spec("e"),
    ]
    assert [placement.place(one) for one in specs] == [0, 2, 1, 0, 2]


def test_loads_follow_output_and_endings():
    placement = Placement(build("total_tokens"), range(2))
    assert [placement.place(spec("a", 10)), placement.place(spec("b", 12))] == [0, 1]
    placement.advance(0, [Progress("a", [1] * 5)])
    assert placement.place(spec("c", 20)) == 1
    placement.advance(1, [Progress("c", [1], ending=Ending("length"))])
    assert placement.place(spec("d")) == 1
    assert placement.remove(1) == ["b", "d"]
    assert [placement.place(spec("e")), placement.place(spec("f", dp_rank=1))] == [0, None]


@pytest.mark.parametrize("answer", [lambda: 7, lambda: None, lambda: 1 / 0])
def test_a_faulty_balancer_fails_no_request(answer, caplog):
    class Faulty(Balancer):
        def choose(self, request, replicas):
            return answer()

    placement = Placement(Faulty(CONTEXT), range(2))
    assert [placement.place(spec(id_)) for id_ in "abc"] == [0, 1, 0]
    assert placement.place(spec("d", dp_rank=0)) == 0
    assert caplog.text.count("chose no offered replica") == 1
