"""Seeded random traffic. `Simulation` checks the pages at each step, and the outputs at the end."""

import random
from array import array
from collections import Counter
from itertools import product

import pytest

from graftwork.scheduler.sliding import window_span
from graftwork.transport.messages import LogprobSpec
from tests.support.simulation import (
    VOCAB_SIZE,
    PipelineSimulation,
    Simulation,
    adaptive_length,
    fixed_length,
    run_alone,
)

POLICIES = ["fcfs", "lof", "random", "lpm", "dfs-weight"]
CACHES = [
    {"radix_eviction_policy": "lru"},
    {"radix_eviction_policy": "lfu"},
    {"disable_radix_cache": True},
]


def random_sliding_pool(rng, page_size):
    """From the least that the engine allows, which most requests outgrow, to plenty."""
    window = rng.choice([1, 5, 16, 17, 30])
    return int(window_span(window, page_size) * rng.choice([1, 1.5, 2, 3, 8])), window


def random_simulation(rng, policy, page_size, depth, crowded, slides, kind):
    [cache] = rng.choices(CACHES, weights=[3, 3, 1])
    return kind(
        sliding=random_sliding_pool(rng, page_size) if slides else None,
        num_pages=rng.choice([48, 96, 192]) // page_size,
        page_size=page_size,
        depth=depth,
        options={"schedule_policy": policy, **cache},
        max_running_requests=8 if crowded else rng.choice([1, 3, 8]),
        prompt_budget=rng.choice([3, 16, 24, 512]),
        chunked=slides or rng.random() < 0.7,
        mixed=rng.random() < 0.6,
        conservativeness=0 if crowded else rng.choice([0, 0.3, 1]),
        priority_sign=rng.choice([0, 1, -1]) if policy in ("fcfs", "lof") else 0,
        preemption_threshold=rng.choice([0, 10]),
    )


def random_prompt(rng, simulation):
    """A new prompt, a repeat, a branch off an earlier one, or the next turn after its answer."""
    fresh = rng.choices(range(VOCAB_SIZE), k=rng.randint(1, 24))
    recent = list(simulation.specs.values())[-4:]
    if not recent or rng.random() < 0.25:
        return fresh
    earlier = rng.choice(recent)
    prompt = array("i", earlier.token_ids).tolist()
    branch = prompt[: rng.randint(1, len(prompt))] + fresh
    return rng.choice([prompt, branch, prompt + run_alone(earlier).token_ids + fresh[:3]])


def submit_random(rng, simulation):
    # Some requests fill the whole pool.
    limit = min(simulation.pool.num_pages * simulation.pool.page_size, 96)
    prompt = random_prompt(rng, simulation)[: rng.choice([limit // 3, limit // 2, limit])]
    scoring = [None, LogprobSpec(), LogprobSpec(prompt_start=rng.randrange(len(prompt)))]
    simulation.submit(
        prompt,
        min(rng.choice([0, 1, 2, 8, 20, 40]), limit - len(prompt)),
        namespace=int(rng.random() < 0.15),
        stops=range(rng.choice([0, 0, VOCAB_SIZE // 10])),
        priority=rng.choice([None, 0, 5, 20, 40]),
        report_interval=rng.choice([0, 1, 3]),
        logprobs=rng.choices(scoring, weights=[3, 1, 1])[0],
    )


def watch(rng, simulation):
    """Count preemptions, and let some policies cap their grants."""
    scheduler, policy = simulation.scheduler, simulation.policy
    preempt = scheduler._preempt

    def counted_preempt():
        before = scheduler._num_retractions
        answer = preempt()
        simulation.events["preemptions"] += scheduler._num_retractions - before
        return answer

    scheduler._preempt = counted_preempt
    if rng.random() < 0.2:
        policy.limit_grant = lambda request, num_tokens: rng.randint(1, num_tokens)


def run_traffic(seed, policy, page_size, depth, slides=False, drafts=False, stages=1):
    rng = random.Random(f"{seed} {policy} {page_size} {depth}")
    # The seed itself picks the rarer conditions, so that a few seeds are sure to meet them.
    kind = Simulation if stages == 1 else PipelineSimulation
    simulation = random_simulation(rng, policy, page_size, depth, seed % 3 == 0, slides, kind)
    scheduler, events = simulation.scheduler, simulation.events
    if drafts:
        length = rng.choice([fixed_length, fixed_length, adaptive_length])(rng.choice([1, 4, 20]))
        simulation.draft(rng, length, max_queries=rng.choice([8, 12, 200]), lookahead=seed % 2)
    if stages > 1:
        simulation.fill_stages(stages)
    watch(rng, simulation)
    failure_rate = 0.1 if seed % 2 else 0
    while len(simulation.specs) < 30:
        for _ in range(rng.choice([0, 1, 1, 4])):
            submit_random(rng, simulation)
        simulation.step(rng.choice([1, 1, 2, 5, 30]))
        if simulation.specs and rng.random() < 0.2:
            simulation.abort(rng.choice(list(simulation.specs)[-6:]))
        if rng.random() < 0.15:
            assert scheduler.flush_cache() == scheduler.idle
        if slides and rng.random() < 0.05:
            scheduler.forget_kv()
        if rng.random() < failure_rate:
            before = scheduler._num_retractions - events["preemptions"]
            simulation.fail()
            events["retractions"] -= scheduler._num_retractions - events["preemptions"] - before
    simulation.finish()
    outcomes = simulation.outcomes.values()
    assert sum(o.num_retractions for o in outcomes) == scheduler.state()["num_retractions"]
    events["retractions"] += scheduler.state()["num_retractions"] - events["preemptions"]
    events["hits"] += sum(outcome.cached_tokens > 0 for outcome in outcomes)
    events["scored prompts"] += sum(bool(outcome.prompt_logprobs) for outcome in outcomes)
    events.update(outcome.ending.reason for outcome in outcomes)
    return events


@pytest.mark.parametrize(
    "seeds", [range(8), pytest.param(range(8, 150), marks=pytest.mark.full)], ids=["few", "many"]
)
@pytest.mark.parametrize("depth", [1, 2], ids=["in_turn", "overlapped"])
@pytest.mark.parametrize("page_size", [1, 4, 16])
@pytest.mark.parametrize("policy", POLICIES)
def test_random_traffic_changes_no_output_and_loses_no_page(policy, page_size, depth, seeds):
    events = Counter()
    for seed in seeds:
        events += run_traffic(seed, policy, page_size, depth)
    expected = {"retractions", "hits", "evicted pages", "scored prompts"}
    expected |= {"stop", "length", "abort", "error"}
    if policy in ("fcfs", "lof"):
        expected.add("preemptions")
    assert set(events) == expected


@pytest.mark.parametrize(
    ("seeds", "policies"),
    [([2, 3], ["fcfs"]), pytest.param(range(20), POLICIES, marks=pytest.mark.full)],
    ids=["few", "many"],
)
@pytest.mark.parametrize("depth", [1, 2], ids=["in_turn", "overlapped"])
def test_a_sliding_pool_loses_no_page_and_none_is_read_once_freed(depth, seeds, policies):
    events = Counter()
    for seed, policy, page_size in product(seeds, policies, [1, 4, 16]):
        events += run_traffic(seed, policy, page_size, depth, slides=True)
    assert set(events) >= {"retractions", "preemptions", "hits", "evicted pages", "abort", "error"}


@pytest.mark.parametrize(
    ("seeds", "policies"),
    [([2, 3], ["fcfs"]), pytest.param(range(12), POLICIES, marks=pytest.mark.full)],
    ids=["few", "many"],
)
@pytest.mark.parametrize("slides", [False, True], ids=["full", "sliding"])
def test_drafts_change_no_output_and_lose_no_page(slides, seeds, policies):
    events = Counter()
    for seed, policy, page_size, depth in product(seeds, policies, [1, 4], [1, 2]):
        events += run_traffic(seed, policy, page_size, depth, slides, drafts=True)
    assert set(events) >= {"accepted", "rejected", "retractions", "hits", "stop", "abort", "error"}


@pytest.mark.parametrize(
    "seeds", [[3], pytest.param(range(10), marks=pytest.mark.full)], ids=["few", "many"]
)
@pytest.mark.parametrize("stages", [2, 4])
def test_micro_batches_change_no_output_and_lose_no_page(stages, seeds):
    events, either = Counter(), [False, True]
    for seed, page_size, depth, slides, drafts in product(seeds, [1, 4], [1, 2], either, either):
        events += run_traffic(seed, "fcfs", page_size, depth, slides, drafts, stages)
    assert set(events) >= {"full pipelines", "accepted", "retractions", "hits", "stop", "abort"}
