"""The kernels that run the jobs of `planning`, each once for every group of heads."""

import triton
import triton.language as tl

from graftwork_attention_triton import planning
from graftwork_attention_triton.online import (
    add_sinks,
    attend_span,
    load_queries,
    locate,
    start_state,
    store_results,
)
from graftwork_kernels_triton.device import await_inputs, prefetch

_OWN_FIELDS = tl.constexpr(planning.OWN_FIELDS)
_SHARED_FIELDS = tl.constexpr(planning.SHARED_FIELDS)


@triton.jit
def _store_parts(
    state: tl.tuple,
    part_results: tl.tensor,
    part_weights: tl.tensor,
    cells: tl.tensor,
    real: tl.tensor,
) -> None:
    sums, top, total = state
    WIDTH: tl.constexpr = sums.shape[1]
    targets = part_results + cells[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    tl.store(targets, sums * (1 / total)[:, None], real[:, None])
    tl.store(part_weights + cells, top + tl.log2(total), real)


@triton.jit(do_not_specialize=["pages_stride"])
def shared_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    part_results: tl.tensor,
    part_weights: tl.tensor,
    page_table: tl.tensor,
    pages_stride: tl.tensor,
    scale: tl.tensor,
    jobs: tl.tensor,
    members: tl.tensor,
    FORM: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A fixed number of programs take turns at the jobs, however many those are."""
    HEADS: tl.constexpr = FORM.groups * FORM.group
    group, num_jobs = tl.program_id(0) % FORM.groups, tl.load(jobs)
    seats = tl.arange(0, ROWS) // FORM.group
    heads = group * FORM.group + tl.arange(0, ROWS) % FORM.group
    await_inputs(CHAINED)
    for index in range(
        tl.program_id(0) // FORM.groups, num_jobs, tl.num_programs(0) // FORM.groups
    ):
        job = jobs + 1 + index * _SHARED_FIELDS
        pages = page_table + tl.load(job).to(tl.int64) * pages_stride
        entries, real = members + (tl.load(job + 3) + seats) * 2, seats < tl.load(job + 4)
        starts = queries + (tl.load(entries, real, 0) * HEADS + heads) * FORM.head_dim
        state = attend_span(
            start_state(ROWS, FORM.width), load_queries(starts, real, FORM), keys, values, pages,
            group, tl.load(job + 1), tl.load(job + 2), None, scale, FORM, KEYS, RAGGED=True,
        )  # fmt: skip
        cells = tl.load(entries + 1, real, 0) * HEADS + heads
        _store_parts(state, part_results, part_weights, cells, real)


@triton.jit(do_not_specialize=["pages_stride", "own_base"])
def own_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    part_results: tl.tensor,
    part_weights: tl.tensor,
    page_table: tl.tensor,
    pages_stride: tl.tensor,
    scale: tl.tensor,
    jobs: tl.tensor,
    arrivals: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    own_base: tl.tensor,
    FORM: tl.constexpr,
    GROUP_LANES: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Own parts follow the shared ones, from `own_base`. `arrivals` starts and ends as zeros."""
    HEADS: tl.constexpr = FORM.groups * FORM.group
    job, group = (
        jobs + tl.program_id(0) // FORM.groups * _OWN_FIELDS,
        tl.program_id(0) % FORM.groups,
    )
    request, start, end = tl.load(job), tl.load(job + 2), tl.load(job + 3)
    pages = page_table + tl.load(job + 1).to(tl.int64) * pages_stride
    part, first_own, num_own = tl.load(job + 4), tl.load(job + 5), tl.load(job + 6)
    first_shared, num_shared = tl.load(job + 7), tl.load(job + 8)
    if end == 0:
        return  # Some program has a job, and waits for the inputs on behalf of this one.
    lines = locate(pages, start + tl.arange(0, KEYS), end, group, FORM)[:, None]
    lines += tl.minimum(tl.arange(0, (FORM.width + 63) // 64) * 64, FORM.out_dim - 1)[None, :]
    prefetch(keys + lines, CHAINED)
    if values is not None:
        prefetch(values + lines, CHAINED)
    await_inputs(CHAINED)

    heads, real = group * FORM.group + tl.arange(0, ROWS), tl.arange(0, ROWS) < FORM.group
    tile = load_queries(queries + (request * HEADS + heads) * FORM.head_dim, real, FORM)
    state = start_state(ROWS, FORM.width)
    if sinks is not None:
        state = add_sinks(state, sinks + heads, real & (part == first_own))
    state = attend_span(
        state, tile, keys, values, pages, group, start, end, None, scale, FORM, KEYS, RAGGED=True
    )
    out += request * (HEADS * FORM.out_dim)
    if num_own + num_shared == 1:
        store_results(state, out + heads * FORM.out_dim, real, FORM)
        return

    _store_parts(state, part_results, part_weights, (own_base + part) * HEADS + heads, real)
    tl.debug_barrier()
    if num_own > 1:
        counter = arrivals + request * FORM.groups + group
        if tl.atomic_add(counter, 1, sem="acq_rel") != num_own - 1:
            return
        tl.store(counter, 0)
    _merge(
        part_results, part_weights, out, group * FORM.group,
        own_base + first_own, num_own, first_shared, num_shared, FORM, GROUP_LANES,
    )  # fmt: skip


@triton.jit
def _merge(
    part_results: tl.tensor,
    part_weights: tl.tensor,
    out: tl.tensor,
    first_head: tl.tensor,
    first_own: tl.tensor,
    num_own: tl.tensor,
    first_shared: tl.tensor,
    num_shared: tl.tensor,
    FORM: tl.constexpr,
    GROUP_LANES: tl.constexpr,
) -> None:
    HEADS: tl.constexpr = FORM.groups * FORM.group
    WIDTH: tl.constexpr = FORM.width
    AT_ONCE: tl.constexpr = (4095 + GROUP_LANES * WIDTH) // (GROUP_LANES * WIDTH)
    heads = first_head + tl.minimum(tl.arange(0, GROUP_LANES), FORM.group - 1)
    columns = tl.arange(0, WIDTH)
    sums, top, total = start_state(GROUP_LANES, WIDTH)
    for first in tl.range(0, num_own + num_shared, AT_ONCE, num_stages=1):
        index = first + tl.arange(0, AT_ONCE)
        parts = tl.where(index < num_own, first_own + index, first_shared + index - num_own)
        cells, real = (
            parts[None, :] * HEADS + heads[:, None],
            (index < num_own + num_shared)[None, :],
        )
        # Other processors wrote these, so the L1 cache must not answer.
        logs = tl.load(part_weights + cells, real, -float("inf"), cache_modifier=".cg")
        sources = part_results + cells[:, :, None] * WIDTH + columns[None, None, :]
        results = tl.load(sources, real[:, :, None], 0.0, cache_modifier=".cg")
        new_top = tl.maximum(top, tl.max(logs, 1))
        weights, fade = tl.exp2(logs - new_top[:, None]), tl.exp2(top - new_top)
        sums = sums * fade[:, None] + tl.sum(results * weights[:, :, None], 1)
        total = total * fade + tl.sum(weights, 1)
        top = new_top
    wanted = tl.arange(0, GROUP_LANES) < FORM.group
    store_results((sums, top, total), out + heads * FORM.out_dim, wanted, FORM)
