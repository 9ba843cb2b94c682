"""The scheduler's half of speculation. Each made-up device gives its costs in plain steps."""

import random

import pytest

from graftwork.api import CommittedStep, DraftOffer
from graftwork.scheduler.guards import GuardedDraftPolicy
from graftwork_speculative_lengths.policies import FixedLength
from tests.support.simulation import Simulation, adaptive_length, fixed_length


def bound_by_memory(num_requests, num_drafts):
    return 1.1 + 0.002 * num_drafts


def bound_by_compute(num_requests, num_drafts):
    return 1.05 + num_drafts / num_requests


def slow_drafter(num_requests, num_drafts):
    return 1.05 + 0.3 * num_drafts / num_requests


def speed(chooser, cost, acceptance, num_requests, steps=1500, found=1.0):
    """Against that without drafts. A twentieth of the steps are disturbed."""
    rng, tokens, elapsed = random.Random(0), 0, 0
    for _ in range(steps):
        quota = chooser.choose(DraftOffer(num_requests=num_requests, room=256 - num_requests))
        drafted = [quota.length * (rng.random() < found) for _ in range(quota.num_requests)]
        accepted = [0] * len(drafted)
        for index, count in enumerate(drafted):
            while accepted[index] < count and rng.random() < acceptance:
                accepted[index] += 1
        seconds = cost(num_requests, sum(drafted)) if drafted else 1
        step = CommittedStep(
            num_requests=num_requests,
            seconds=seconds * (5 if rng.random() < 0.05 else rng.uniform(0.98, 1.02)),
            asked=bool(drafted),
            length=quota.length,
            drafted=drafted,
            accepted=accepted,
        )
        chooser.observe(step)
        tokens += 1 + sum(accepted) / num_requests
        elapsed += seconds
    return tokens / elapsed


@pytest.mark.parametrize("num_requests", [1, 32])
@pytest.mark.parametrize("acceptance", [0, 0.3, 0.6, 0.95])
@pytest.mark.parametrize("cost", [bound_by_memory, bound_by_compute, slow_drafter])
def test_it_nears_the_best_fixed_length_and_is_never_much_slower(cost, acceptance, num_requests):
    best = max(
        sum(acceptance**depth for depth in range(length + 1))
        / cost(num_requests, length * num_requests)
        for length in range(1, 8)
    )
    assert speed(adaptive_length(7), cost, acceptance, num_requests) > max(0.96, 0.88 * best)


def test_it_comes_back_when_drafts_turn_good():
    chooser = adaptive_length(7)
    assert speed(chooser, bound_by_memory, 0, 1, steps=500) > 0.98
    assert speed(chooser, bound_by_memory, 1, 1, steps=130) > 3


def test_each_batch_size_has_its_own_costs():
    chooser = adaptive_length(7)
    assert speed(chooser, bound_by_compute, 0.8, 64) > 0.96
    assert speed(chooser, bound_by_memory, 0.8, 2, steps=200) > 2.5


def test_it_asks_less_often_where_finding_nothing_costs_time():
    assert speed(adaptive_length(7), bound_by_memory, 1, 1, found=0) > 0.97


def test_a_policy_that_is_also_an_empty_container_is_asked():
    policy = type("Sized", (FixedLength,), {"__len__": lambda _: 0})(fixed_length(4).context)
    assert GuardedDraftPolicy(policy).choose(DraftOffer(num_requests=1, room=9)).length == 4


def test_a_step_with_no_room_for_drafts_stays_overlapped():
    simulation = Simulation(depth=2, max_running_requests=2)
    simulation.draft(random.Random(0), fixed_length(4), max_queries=2, lookahead=0)
    for token_id in (1, 2):
        simulation.submit([token_id], 20)
    simulation.step(10)
    assert len(simulation.plans) == 10
    simulation.finish()


def test_a_page_is_not_shared_across_different_next_tokens_if_it_depends_on_them():
    simulation = Simulation(page_size=2)
    simulation.draft(random.Random(0), fixed_length(1), max_queries=8, lookahead=1)
    cached = []
    for prompt in ([1, 2, 3, 4, 5], [1, 2, 3, 4, 5], [1, 2, 3, 4, 6], [9, 2, 3, 4, 5]):
        request_id = simulation.submit(prompt, 1)
        simulation.step(2)
        cached.append(simulation.outcomes[request_id].cached_tokens)
    assert cached == [0, 4, 2, 0]
