"""The scheduler's rules, one at a time. `finish` also checks every output and every page."""

import pytest

from graftwork.api import Provider, SchedulingPolicy, hookimpl
from tests.support.simulation import GARBAGE, Simulation


def tokens(first, count):
    return list(range(first, first + count))


def retractions(simulation):
    return [outcome.num_retractions for outcome in simulation.outcomes.values()]


@pytest.fixture(params=[1, 2], ids=["in_turn", "overlapped"])
def depth(request):
    return request.param


def test_the_simulation_notices_a_spoilt_page():
    simulation = Simulation()
    simulation.submit(tokens(0, 8), 4)
    simulation.step()
    simulation.runner.second[simulation.plans[0].admissions[0].pages[3]] = GARBAGE
    with pytest.raises(AssertionError):
        simulation.finish()


@pytest.mark.parametrize("prompt_budget", [7, 512])
@pytest.mark.parametrize("page_size", [1, 4, 16])
@pytest.mark.parametrize("policy", ["fcfs", "lof", "random", "lpm", "dfs-weight"])
def test_requests_that_arrive_together_compute_their_prefix_once(policy, page_size, prompt_budget):
    options = {"schedule_policy": policy}
    simulation = Simulation(
        page_size=page_size, depth=2, options=options, prompt_budget=prompt_budget
    )
    for index in range(6):
        simulation.submit(tokens(0, 48) + tokens(100 + 10 * index, 5), 3)
    simulation.finish()
    assert simulation.num_chunk_tokens == 48 + 6 * 5
    assert sorted(o.cached_tokens for o in simulation.outcomes.values()) == [0] + [48] * 5


def test_namespaces_share_no_prefix():
    simulation = Simulation()
    for namespace in (0, 1, 1):
        simulation.submit(tokens(0, 20), 3, namespace=namespace)
    simulation.finish()
    assert [outcome.cached_tokens for outcome in simulation.outcomes.values()] == [0, 0, 19]


def test_the_next_turn_reuses_the_answer(depth):
    simulation = Simulation(depth=depth)
    first = simulation.submit(tokens(0, 10), 6)
    simulation.step(10)
    second = simulation.submit(tokens(0, 10) + simulation.outcomes[first].token_ids + [1, 2], 2)
    simulation.finish()
    assert simulation.outcomes[second].cached_tokens == 15


def test_scored_tokens_are_computed_although_cached():
    simulation = Simulation(page_size=4)
    simulation.submit(tokens(0, 20), 1)
    scored = simulation.submit(tokens(0, 20), 0, score_from=9)
    simulation.finish()
    assert simulation.outcomes[scored].cached_tokens == 8
    assert len(simulation.outcomes[scored].prompt_logprobs) == 10


def test_an_unsplit_prompt_over_the_budget_runs_alone():
    simulation = Simulation(chunked=False, prompt_budget=10)
    for first, count in [(0, 4), (100, 30), (200, 4), (300, 6)]:
        simulation.submit(tokens(first, count), 1)
    simulation.finish()
    assert [[c.num_tokens for c in plan.chunks] for plan in simulation.plans] == [[4], [30], [4, 6]]


@pytest.mark.parametrize("page_size", [1, 16])
def test_requests_as_large_as_the_pool_take_turns(page_size, depth):
    simulation = Simulation(
        num_pages=64 // page_size, page_size=page_size, depth=depth, conservativeness=0
    )
    for index in range(4):
        simulation.submit(tokens(100 * index, 4), 60)
    simulation.finish()
    assert simulation.ended == ["0", "1", "2", "3"]
    assert retractions(simulation)[0] == 0 < retractions(simulation)[3]


def test_conservativeness_trades_concurrency_for_retractions(depth):
    def run(conservativeness):
        simulation = Simulation(num_pages=120, depth=depth, conservativeness=conservativeness)
        for index in range(8):
            simulation.submit(tokens(100 * index, 10), 40)
        simulation.finish()
        return len(simulation.plans[0].admissions), sum(retractions(simulation))

    (bold, bold_retractions), (usual, usual_retractions), wary = run(0), run(1), run(2)
    assert (bold, usual, wary[0]) == (8, 3, 2)
    assert bold_retractions > usual_retractions >= wary[1] == 0


@pytest.mark.parametrize(("sign", "order"), [(0, "0123"), (1, "3120"), (-1, "2130")])
def test_priorities_order_the_queue_and_unset_comes_last(sign, order):
    simulation = Simulation(max_running_requests=1, priority_sign=sign)
    for priority in (None, 0, -4, 3):
        simulation.submit([1], 2, priority=priority)
    simulation.finish()
    assert simulation.ended == list(order)


@pytest.mark.parametrize("scarce", [{"max_running_requests": 1}, {"num_pages": 60}])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("lead", "preempts"), [(10, False), (11, True)])
def test_preemption_needs_a_lead_above_the_threshold(lead, preempts, sign, scarce, depth):
    simulation = Simulation(depth=depth, priority_sign=sign, **scarce)
    simulation.submit(tokens(0, 30), 25, priority=5)
    simulation.step(3)
    simulation.submit(tokens(100, 40), 5, priority=5 + sign * lead)
    simulation.finish()
    assert retractions(simulation) == [preempts, 0]
    assert simulation.ended == (["1", "0"] if preempts else ["0", "1"])


def test_preemption_displaces_only_as_many_as_it_must(depth):
    simulation = Simulation(num_pages=120, depth=depth, priority_sign=1, conservativeness=0)
    for index, priority in enumerate([1, 0, 2]):
        simulation.submit(tokens(100 * index, 30), 10, priority=priority)
    simulation.step(2)
    simulation.submit(tokens(500, 35), 2, priority=50)
    simulation.finish()
    assert retractions(simulation) == [0, 1, 0, 0]


def test_nobody_is_displaced_if_that_would_free_too_little(depth):
    simulation = Simulation(num_pages=100, depth=depth, priority_sign=1, conservativeness=0)
    simulation.submit(tokens(0, 60), 10, priority=50)
    simulation.submit(tokens(100, 10), 10, priority=0)
    simulation.step(2)
    simulation.submit(tokens(200, 50), 2, priority=50)
    simulation.finish()
    assert retractions(simulation) == [0, 0, 0]


def test_a_prefix_shared_with_the_urgent_request_is_not_counted_as_freed(depth):
    simulation = Simulation(num_pages=100, depth=depth, priority_sign=1, conservativeness=0)
    simulation.submit(tokens(0, 40), 10, priority=50)
    simulation.submit(tokens(100, 40), 10, priority=0)
    simulation.step(2)
    simulation.submit(tokens(100, 75), 2, priority=50)
    simulation.finish()
    assert retractions(simulation) == [0, 0, 0]


def test_a_prefix_that_only_the_displaced_share_is_counted_as_freed(depth):
    simulation = Simulation(num_pages=100, depth=depth, priority_sign=1, conservativeness=0)
    simulation.submit(tokens(0, 5), 12, priority=50)
    for last in (1, 2):
        simulation.submit([*tokens(100, 55), last], 12, priority=0)
    simulation.step(2)
    urgent = simulation.submit(tokens(200, 60), 2, priority=50)
    simulation.finish()
    assert simulation.ended[0] == urgent


def test_an_urgent_request_does_not_wait_for_a_long_prompt_that_it_may_displace(depth):
    simulation = Simulation(depth=depth, priority_sign=1, max_running_requests=1, prompt_budget=4)
    simulation.submit(tokens(0, 200), 1, priority=0)
    simulation.step(2)
    simulation.submit(tokens(500, 4), 1, priority=50)
    simulation.finish()
    assert simulation.ended == ["1", "0"]


def test_an_urgent_prompt_is_read_before_the_rest_of_a_long_one(depth):
    simulation = Simulation(depth=depth, priority_sign=1, prompt_budget=4)
    simulation.submit(tokens(0, 200), 1, priority=0)
    simulation.step(2)
    simulation.submit(tokens(500, 9), 2, priority=1)
    simulation.finish()
    assert simulation.ended == ["1", "0"]
    assert retractions(simulation) == [0, 0]


def test_an_abort_keeps_the_pages_until_the_launched_step_ends():
    simulation = Simulation(depth=2)
    writer = simulation.submit(tokens(0, 20), 5)
    reader = simulation.submit(tokens(0, 21), 5)
    simulation.step()
    simulation.abort(writer)
    assert simulation.ended == [writer]
    assert simulation.scheduler.state()["num_used_pages"] == 21
    assert not simulation.scheduler.flush_cache()
    simulation.finish()
    assert simulation.outcomes[reader].cached_tokens == 20


def test_a_failed_step_ends_only_its_own_requests_and_leaves_nothing_cached(depth):
    simulation = Simulation(depth=depth, max_running_requests=1)
    failed = simulation.submit(tokens(0, 20), 5)
    spared = simulation.submit(tokens(0, 20), 5)
    simulation.fail()
    simulation.finish()
    assert simulation.outcomes[failed].ending.reason == "error"
    assert simulation.outcomes[spared].ending.reason == "length"
    assert simulation.outcomes[spared].cached_tokens == 0


class Gated(SchedulingPolicy):
    """Wraps fcfs: holds back the users in `barred`, and caps grants as the metadata says."""

    def __init__(self, context):
        super().__init__(context)
        self.inner = context.build("fcfs")
        self.barred = set()
        self.num_served = 0

    def add(self, request):
        self.inner.add(request)

    def remove(self, request):
        self.inner.remove(request)

    def candidates(self):
        return (r for r in self.inner.candidates() if r.metadata.get("user") not in self.barred)

    def limit_grant(self, request, num_tokens):
        return request.metadata.get("cap", num_tokens)

    def served(self, requests, num_tokens):
        assert len(requests) == len(num_tokens)
        self.num_served += sum(num_tokens)


class GatedPlugin:
    @hookimpl
    def graftwork_scheduling_policies(self):
        yield Provider("gated", Gated)


@pytest.fixture
def gated(depth):
    return Simulation(depth=depth, options={"plugins": [GatedPlugin()], "schedule_policy": "gated"})


def test_a_policy_can_hold_a_request_back(gated):
    gated.policy.barred.add("ann")
    gated.submit(tokens(0, 5), 2, metadata={"user": "ann"})
    free = gated.submit(tokens(100, 5), 2, metadata={"user": "bob"})
    gated.step(20)
    assert gated.ended == [free]
    assert not gated.scheduler.idle
    gated.policy.barred.clear()
    gated.finish()


@pytest.mark.parametrize(("cap", "sizes"), [(2, [2, 2, 1]), (0, [1] * 5), (99, [5])])
def test_a_policy_can_cap_a_grant_and_hears_what_was_served(gated, cap, sizes):
    gated.submit(tokens(0, 5), 4, metadata={"cap": cap})
    gated.finish()
    assert [chunk.num_tokens for plan in gated.plans for chunk in plan.chunks] == sizes
    assert gated.policy.num_served == 5 + 3
