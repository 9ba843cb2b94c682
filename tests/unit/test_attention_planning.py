"""Whatever is shared, a decode step's jobs read each position once and fit their buffers."""

import numpy as np
import pytest

from graftwork.runner.shared_prefixes import find_shared_prefixes
from graftwork_attention_triton.planning import OwnJobs, Sharing

PAGE, SPARE_JOBS = 16, 20


def random_forest(rng, count):
    """Each request copies some leading pages of an earlier one."""
    table = np.arange(1, count * 80 + 1, dtype=np.int32).reshape(count, 80)
    lengths = rng.integers(1, 80 * PAGE, count).astype(np.int32)
    for request in range(1, count):
        source = rng.integers(min(request, 6))
        pages = rng.choice([0, 1, 9, 80])
        pages = min(pages, (lengths[request] - 1) // PAGE, (lengths[source] - 1) // PAGE)
        table[request, :pages] = table[source, :pages]
    return table, lengths


@pytest.mark.parametrize("seed", range(40))
def test_jobs_cover_every_position_once(seed):
    rng = np.random.default_rng(seed)
    count = int(rng.integers(1, 70))
    table, lengths = random_forest(rng, count)
    rows = np.arange(count, dtype=np.int32)
    sharing = Sharing(
        members_per_job=int(rng.choice([1, 5, 32])),
        block=64,
        jobs_at_once=33,
        max_parts=int(rng.choice([count, 1000])),
        min_saving=int(rng.choice([0, 500])),
    )
    shared = sharing.plan(find_shared_prefixes(table, rows, lengths - 1, PAGE), rows)
    starts = shared.covered if shared else lengths * 0
    own = OwnJobs(64, SPARE_JOBS).plan(rows, starts, lengths, shared, count)

    reads = np.zeros((count, 80 * PAGE), int)
    shared_parts, own_parts = ([[] for _ in rows] for _ in range(2))
    for row, start, end, first, size in shared.jobs if shared else ():
        assert size <= sharing.members_per_job
        for request, part in shared.members[first : first + size]:
            span = slice(start // PAGE, -(-end // PAGE))
            assert (table[request, span] == table[row, span]).all()
            assert part < sharing.max_parts
            reads[request, start:end] += 1
            shared_parts[request].append(part)
    jobs = own[own[:, 3] > 0]
    for request, _, start, end, part, *_ in jobs:
        reads[request, start:end] += 1
        own_parts[request].append(part)
    assert (reads == (np.arange(80 * PAGE) < lengths[:, None])).all()
    for request, *_, first_own, num_own, first_shared, num_shared in jobs:
        assert sorted(own_parts[request]) == list(range(first_own, first_own + num_own))
        assert sorted(shared_parts[request]) == list(range(first_shared, first_shared + num_shared))


@pytest.mark.parametrize("window", [None, 100])
@pytest.mark.parametrize("count", [1, 5, 40])
def test_jobs_do_not_depend_on_the_steps_before(count, window):
    rng = np.random.default_rng(count)
    planner, room = OwnJobs(64, SPARE_JOBS), count
    rows, ends = np.arange(count, dtype=np.int32), rng.integers(1, 900, count).astype(np.int32)
    for step in range(300):
        ends = np.maximum(ends + rng.integers(-2, 6, count), 1).astype(np.int32)
        if step % 50 == 49:
            rows, room = rng.permutation(rows), count + int(rng.integers(3))
        step_of = (rows, np.maximum(ends - (window or ends), 0), ends, None, room)
        fresh = OwnJobs(64, SPARE_JOBS).plan(*step_of)
        assert sorted(planner.plan(*step_of).tolist()) == sorted(fresh.tolist())


def test_a_short_common_start_is_read_with_the_documents_below_it():
    table = np.arange(1, 8 * 40 + 1, dtype=np.int32).reshape(8, 40)
    table[:4, :32], table[4:, :32] = table[0, :32], table[4, :32]
    table[:, 0] = 1
    rows = np.arange(8, dtype=np.int32)
    spans = find_shared_prefixes(table, rows, np.full(8, 600), PAGE)
    assert len(spans) == 3
    plan = Sharing(32, 64, 1, 1000, min_saving=100).plan(spans, rows)
    assert plan.jobs[:, [1, 2, 4]].tolist() == [[0, 512, 4]] * 2
    assert Sharing(32, 64, 1, 1000, min_saving=4000).plan(spans, rows) is None
