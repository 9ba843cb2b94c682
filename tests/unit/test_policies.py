"""Each policy's order, against a plain statement of its rule."""

import math
import random
from collections import Counter
from itertools import islice

import pytest

from graftwork.api import Capability, PolicyContext
from graftwork.registry import Setup
from graftwork.testing.scheduling import SampleRequest

POLICIES = ["fcfs", "lof", "random", "lpm", "dfs-weight"]
WINDOW = 128


@pytest.fixture(scope="module")
def setup():
    return Setup({})


@pytest.fixture
def holding(setup):
    def holding(name, requests, seed=0):
        context = PolicyContext(page_size=1, seed=seed, cached_pages=lambda request: request.pages)
        policy = setup.build(setup.lookup("policy", name), context)
        for request in requests:
            policy.add(request)
        return policy

    return holding


def random_requests(rng, count):
    """Out of order, as retractions leave them, with cached prefixes that branch three ways."""
    page_ids = {}
    requests = []
    for arrival in rng.sample(range(count), count):
        path = tuple(rng.choices("abc", weights=[8, 2, 1], k=rng.randrange(12)))
        pages = [page_ids.setdefault(path[: end + 1], len(page_ids)) for end in range(len(path))]
        urgency = rng.choice([-math.inf, -1, 0, 7])
        limit = rng.randrange(5)
        requests.append(SampleRequest(arrival, urgency=urgency, max_new_tokens=limit, pages=pages))
    return requests


def depth_first(requests, depth=0):
    branches = {}
    for request in requests:
        if len(request.pages) > depth:
            branches.setdefault(request.pages[depth], []).append(request)
    for branch in sorted(branches.values(), key=lambda branch: (-len(branch), branch[0].arrival)):
        yield from depth_first(branch, depth + 1)
    yield from (request for request in requests if len(request.pages) == depth)


RULES = {
    "fcfs": lambda queue: sorted(queue, key=lambda r: -r.urgency),
    "lof": lambda queue: sorted(queue, key=lambda r: (-r.urgency, -r.max_new_tokens)),
    "lpm": lambda queue: sorted(queue[:WINDOW], key=lambda r: -len(r.pages)) + queue[WINDOW:],
    "dfs-weight": lambda queue: [*depth_first(queue[:WINDOW]), *queue[WINDOW:]],
}


@pytest.mark.parametrize("count", [5, 40, 200])
@pytest.mark.parametrize("name", RULES)
def test_the_order_follows_the_rule(holding, name, count):
    rng = random.Random(count)
    requests = random_requests(rng, count)
    policy = holding(name, requests)
    queue = sorted(requests, key=lambda request: request.arrival)
    while queue:
        assert list(policy.candidates()) == RULES[name](queue)
        policy.remove(queue.pop(rng.randrange(len(queue))))


def test_dfs_weight_takes_the_busiest_branch_and_lpm_the_longest(holding):
    paths = [[], [1, 2, 3, 4], [5], [5, 6], [5, 7], [5, 7, 8]]
    requests = [SampleRequest(arrival, pages=pages) for arrival, pages in enumerate(paths)]
    assert [r.arrival for r in holding("dfs-weight", requests).candidates()] == [5, 4, 3, 2, 1, 0]
    assert [r.arrival for r in holding("lpm", requests).candidates()] == [1, 5, 3, 4, 2, 0]


def test_dfs_weight_follows_very_long_prefixes(holding):
    requests = [SampleRequest(arrival, pages=range(50_000 + arrival)) for arrival in range(5)]
    assert list(holding("dfs-weight", requests).candidates()) == requests[::-1]


def test_random_draws_every_order_equally_often(holding):
    policy = holding("random", [SampleRequest(arrival) for arrival in range(3)])
    orders = Counter(tuple(policy.candidates()) for _ in range(6000))
    assert len(orders) == 6
    assert all(880 < count < 1120 for count in orders.values())


def test_random_follows_the_seed(holding):
    requests = [SampleRequest(arrival) for arrival in range(30)]
    first, again, other = (list(holding("random", requests, s).candidates()) for s in (1, 1, 2))
    assert first == again != other


def test_the_least_urgent_and_newest_is_retracted_first(holding):
    running = [SampleRequest(i, urgency=urgency) for i, urgency in enumerate([0, 5, 0, -math.inf])]
    assert [request.arrival for request in holding("fcfs", []).victims(running)] == [3, 2, 0, 1]


def test_only_fcfs_and_lof_declare_priorities(setup):
    capabilities = {name: setup.lookup("policy", name).provider.capabilities for name in POLICIES}
    assert [name for name in POLICIES if Capability.PRIORITIES in capabilities[name]] == [
        "fcfs",
        "lof",
    ]


@pytest.mark.parametrize("name", POLICIES)
def test_a_step_looks_at_few_of_ten_thousand_requests(holding, name):
    seen = set()

    class Watched(SampleRequest):
        def __getattribute__(self, attribute):
            seen.add(id(self))
            return super().__getattribute__(attribute)

        def __hash__(self):
            seen.add(id(self))
            return id(self)

    policy = holding(name, [Watched(arrival) for arrival in range(10_000)])
    seen.clear()
    policy.add(Watched(10_000))
    for request in list(islice(policy.candidates(), 4)):
        policy.remove(request)
    assert 4 <= len(seen) < 2 * WINDOW
