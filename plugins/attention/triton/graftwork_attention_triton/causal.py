"""Attention for runs of queries. Each tile of them reads all its keys, in aligned blocks."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from graftwork.api import AttentionBackend, AttentionBatch, AttentionContext, LayerKV
from graftwork_attention_triton.online import (
    Shape,
    Tile,
    add_sinks,
    attend_span,
    load_queries,
    start_state,
    store_results,
)
from graftwork_attention_triton.planning import cut
from graftwork_kernels_triton.device import await_inputs, describe

_WIDE = Tile(rows=256, keys=64, warps=16, stages=5)
_NARROW = Tile(rows=128, keys=64, warps=8, stages=5)
# One tile for both phases, so that a token is summed alike in either.
_DETERMINISTIC = Tile(rows=64, keys=64, warps=4, stages=3)


class CausalAttention(AttentionBackend):
    wants_shared = False

    def __init__(self, context: AttentionContext) -> None:
        super().__init__(context)
        self._gpu = describe(context.platform.device)
        self._shape = Shape(context, self._gpu)
        wide = _WIDE if self._gpu.shared_memory > 90_000 and not self._shape.latent else _NARROW
        tiles = (_DETERMINISTIC, _DETERMINISTIC) if context.deterministic else (_NARROW, wide)
        self._narrow, self._wide = map(self._shape.fit, tiles)
        most = context.max_requests + context.max_tokens // (self._narrow.rows // self._shape.group)
        self._jobs = torch.zeros(most, 4, dtype=torch.int32, device=context.platform.device)

    def prepare(self, batch: AttentionBatch) -> None:
        self._tile = self._choose_tile(batch)
        owners, offsets, counts = cut(batch.query_lens, self._tile.rows // self._shape.group)
        first_query = (batch.query_lens.cumsum() - batch.query_lens)[owners] + offsets
        first_position = (batch.kv_lens - batch.query_lens)[owners] + offsets
        # A recorded decode step has one program for each padded request.
        self._num_jobs = batch.num_padded if self.context.phase == "decode" else len(owners)
        jobs = np.zeros((self._num_jobs, 4), np.int32)
        fields = np.array([batch.rows[owners], first_query, counts, first_position])
        jobs[: len(owners)] = fields.T[np.argsort(-first_position)]  # the longest start first
        self.context.platform.upload(jobs, self._jobs[: len(jobs)])

    def _choose_tile(self, batch: AttentionBatch) -> Tile:
        """Wide tiles are faster, if the queries fill them and they fill the device."""
        tokens = self._wide.rows // self._shape.group
        jobs = int(((batch.query_lens + tokens - 1) // tokens).sum())
        filled = batch.query_lens.sum() >= 0.8 * jobs * tokens
        enough = jobs * self._shape.num_groups >= self._gpu.processors
        return self._wide if filled and enough else self._narrow

    def attend(self, queries: Tensor, kv: LayerKV, out: Tensor) -> None:
        shape, pages, tile = self._shape, self.context.page_table.device, self._tile
        _causal_kernel[(self._num_jobs * shape.num_groups,)](
            queries, *shape.pools(kv), kv.sinks, out, self._jobs, pages, pages.stride(0),
            shape.scale, shape.form, self.context.spec.window, tile.rows, tile.keys,
            num_warps=tile.warps, num_stages=tile.stages, **self._gpu.launch,
        )  # fmt: skip


@triton.jit(do_not_specialize=["pages_stride"])
def _causal_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    jobs: tl.tensor,
    page_table: tl.tensor,
    pages_stride: tl.tensor,
    scale: tl.tensor,
    FORM: tl.constexpr,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    HEADS: tl.constexpr = FORM.groups * FORM.group
    job, group = jobs + tl.program_id(0) // FORM.groups * 4, tl.program_id(0) % FORM.groups
    pages = page_table + tl.load(job).to(tl.int64) * pages_stride
    first_query, count, first_position = tl.load(job + 1), tl.load(job + 2), tl.load(job + 3)
    await_inputs(CHAINED)
    if count == 0:
        return

    tokens = tl.arange(0, ROWS) // FORM.group
    heads = group * FORM.group + tl.arange(0, ROWS) % FORM.group
    origin, cells, real = first_query.to(tl.int64) * HEADS, tokens * HEADS + heads, tokens < count
    tile = load_queries(queries + origin * FORM.head_dim + cells * FORM.head_dim, real, FORM)
    state = start_state(ROWS, FORM.width)
    if sinks is not None:
        state = add_sinks(state, sinks + heads, real)
    if WINDOW is None:
        edge = first_position // KEYS * KEYS
        state = attend_span(
            state, tile, keys, values, pages, group, 0, edge, None, scale, FORM, KEYS, RAGGED=False
        )
    else:
        edge = tl.maximum(first_position + 1 - WINDOW, 0) // KEYS * KEYS
    state = attend_span(
        state, tile, keys, values, pages, group, edge, first_position + count,
        first_position + tokens, scale, FORM, KEYS, RAGGED=True, WINDOW=WINDOW,
    )  # fmt: skip
    store_results(state, out + origin * FORM.out_dim + cells * FORM.out_dim, real, FORM)
