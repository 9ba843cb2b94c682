"""The kernels that run the jobs of `planning`, each once for every KV head."""

import triton
import triton.language as tl

from graftwork_attention_triton import planning
from graftwork_attention_triton.online import attend_span, locate, start_state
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
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A fixed number of programs take turns at the jobs, however many those are."""
    HEADS: tl.constexpr = KV_HEADS * GROUP
    kv_head, num_jobs = tl.program_id(0) % KV_HEADS, tl.load(jobs)
    seats, heads = tl.arange(0, ROWS) // GROUP, kv_head * GROUP + tl.arange(0, ROWS) % GROUP
    columns = tl.arange(0, WIDTH)[None, :]
    await_inputs(CHAINED)
    for index in range(tl.program_id(0) // KV_HEADS, num_jobs, tl.num_programs(0) // KV_HEADS):
        job = jobs + 1 + index * _SHARED_FIELDS
        pages = page_table + tl.load(job).to(tl.int64) * pages_stride
        entries, real = members + (tl.load(job + 3) + seats) * 2, seats < tl.load(job + 4)
        sources = queries + (tl.load(entries, real, 0) * HEADS + heads)[:, None] * HEAD_DIM
        tile = tl.load(sources + columns, real[:, None] & (columns < HEAD_DIM), 0.0)
        state = attend_span(
            start_state(ROWS, WIDTH), tile, keys + kv_head * HEAD_DIM, values + kv_head * HEAD_DIM,
            pages, tl.load(job + 1), tl.load(job + 2), None, scale,
            KV_HEADS * HEAD_DIM, HEAD_DIM, PAGE, KEYS, RAGGED=True,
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
    out: tl.tensor,
    own_base: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    GROUP_LANES: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Own parts follow the shared ones, from `own_base`. `arrivals` starts and ends as zeros."""
    HEADS: tl.constexpr = KV_HEADS * GROUP
    SLOT: tl.constexpr = KV_HEADS * HEAD_DIM
    job, kv_head = jobs + tl.program_id(0) // KV_HEADS * _OWN_FIELDS, tl.program_id(0) % KV_HEADS
    request, start, end = tl.load(job), tl.load(job + 2), tl.load(job + 3)
    pages = page_table + tl.load(job + 1).to(tl.int64) * pages_stride
    part, first_own, num_own = tl.load(job + 4), tl.load(job + 5), tl.load(job + 6)
    first_shared, num_shared = tl.load(job + 7), tl.load(job + 8)
    if end == 0:
        return  # Some program has a job, and waits for the inputs on behalf of this one.
    keys += kv_head * HEAD_DIM
    values += kv_head * HEAD_DIM
    lines = locate(pages, start + tl.arange(0, KEYS), end, SLOT, PAGE)[:, None]
    lines += tl.minimum(tl.arange(0, (WIDTH + 63) // 64) * 64, HEAD_DIM - 1)[None, :]
    prefetch(keys + lines, CHAINED)
    prefetch(values + lines, CHAINED)
    await_inputs(CHAINED)

    heads, real = kv_head * GROUP + tl.arange(0, ROWS), tl.arange(0, ROWS) < GROUP
    columns = tl.arange(0, WIDTH)[None, :]
    cells = (request * HEADS + heads)[:, None] * HEAD_DIM + columns
    tile = tl.load(queries + cells, real[:, None] & (columns < HEAD_DIM), 0.0)
    state = attend_span(
        start_state(ROWS, WIDTH), tile, keys, values, pages, start, end, None, scale,
        SLOT, HEAD_DIM, PAGE, KEYS, RAGGED=True,
    )  # fmt: skip
    if num_own + num_shared == 1:
        sums, _, total = state
        tl.store(out + cells, sums * (1 / total)[:, None], real[:, None] & (columns < HEAD_DIM))
        return

    _store_parts(state, part_results, part_weights, (own_base + part) * HEADS + heads, real)
    tl.debug_barrier()
    if num_own > 1:
        counter = arrivals + request * KV_HEADS + kv_head
        if tl.atomic_add(counter, 1, sem="acq_rel") != num_own - 1:
            return
        tl.store(counter, 0)
    _merge(
        part_results, part_weights, out + request * (HEADS * HEAD_DIM), kv_head * GROUP,
        own_base + first_own, num_own, first_shared, num_shared,
        HEADS, GROUP, GROUP_LANES, HEAD_DIM, WIDTH,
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
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_LANES: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    AT_ONCE: tl.constexpr = (31 + GROUP_LANES) // GROUP_LANES
    heads = first_head + tl.minimum(tl.arange(0, GROUP_LANES), GROUP - 1)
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
    wanted = (tl.arange(0, GROUP_LANES) < GROUP)[:, None] & (columns < HEAD_DIM)[None, :]
    tl.store(out + heads[:, None] * HEAD_DIM + columns[None, :], sums / total[:, None], wanted)
