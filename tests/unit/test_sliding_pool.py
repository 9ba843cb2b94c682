"""What the sliding pool keeps, and how large it is. `Simulation` checks outputs and pages."""

import pytest

from graftwork.api import AttentionSpec
from graftwork.registry.settings import MemoryOptions
from graftwork.runner.sizing import MAIN, SLIDING, Sizes, pool_pages, sliding_window
from tests.support.simulation import Simulation

SYSTEM = list(range(40))


def cached_tokens(simulation, prompt):
    request_id = simulation.submit(prompt, 2)
    while not simulation.scheduler.idle:
        simulation.step()
    return simulation.outcomes[request_id].cached_tokens


def test_a_hit_ends_where_a_whole_window_is_still_cached():
    simulation = Simulation(page_size=4, sliding=(5, 8))
    assert cached_tokens(simulation, [*SYSTEM, 1]) == 0
    assert cached_tokens(simulation, [*SYSTEM, 2]) == 40
    # The main pool has these tokens, but the window before them has been overwritten.
    assert cached_tokens(simulation, [*SYSTEM[:16], 3]) == 0
    # What that request recomputed now serves the pages that were indexed first.
    assert cached_tokens(simulation, [*SYSTEM[:16], 4]) == 16
    simulation.finish()


@pytest.mark.parametrize("depth", [1, 2])
def test_requests_that_arrive_together_share_their_window(depth):
    simulation = Simulation(page_size=4, depth=depth, sliding=(32, 8))
    for last in range(4):
        simulation.submit([*SYSTEM, last], 20)
    simulation.finish()
    assert simulation.num_chunk_tokens == len(SYSTEM) + 4


@pytest.mark.parametrize("depth", [1, 2])
def test_an_urgent_request_takes_the_sliding_pages_of_another(depth):
    simulation = Simulation(page_size=4, depth=depth, sliding=(5, 8), priority_sign=1)
    slow = simulation.submit(SYSTEM, 60, priority=0)
    simulation.step(20)
    urgent = simulation.submit(range(100, 140), 4, priority=50)
    simulation.finish()
    assert simulation.ended == [urgent, slow]
    assert simulation.outcomes[slow].num_retractions == 1


@pytest.mark.parametrize(
    ("budget", "page_bytes", "options", "expected"),
    [
        (7000, [1, 5], {}, [2000, 1000]),
        (6000, [1, 5], {"swa_full_tokens_ratio": 0.2}, [3000, 600]),
        (6000, [1, 5], {"swa_full_tokens_ratio": 0.001}, [5670, 66]),
        (7000, [1, 5], {"max_total_tokens": 1600}, [100, 100]),
        (60, [1, 5], {}, [10, 10]),
        (6000, [0, 6], {}, [8000, 1000]),
        (600, [0, 6], {}, [2048, 100]),
        (60_000, [1, 5], {}, [38_240, 4352]),
    ],
    ids=[
        "by default",
        "by the option",
        "at least a window",
        "within the limit",
        "less than a window",
        "all layers slide",
        "and serve the whole context",
        "no more than the rows can use",
    ],
)
def test_the_budget_is_divided(budget, page_bytes, options, expected):
    sizes = Sizes(16, 32768, max_requests=16, max_prompt_tokens=512, window=1024)
    assert pool_pages(MemoryOptions(**options), sizes, budget, page_bytes) == expected


def test_layers_slide_together_if_a_request_can_outgrow_their_window():
    specs = [
        AttentionSpec(num_heads=1, num_kv_heads=1, head_dim=8, scale=1, window=window)
        for window in (None, 8, 16, 64)
    ]
    sizes = Sizes(4, 64, 1, 1, sliding_window(MemoryOptions(), specs, 64, chunked=True))
    assert sizes.window == 16
    assert list(map(sizes.group_of, specs)) == [MAIN, SLIDING, SLIDING, MAIN]
    assert sliding_window(MemoryOptions(), specs, 64, chunked=False) is None
    assert sliding_window(MemoryOptions(disable_hybrid_swa_memory=True), specs, 64, True) is None
