"""Attention for runs of queries. Each tile of them reads all its keys, in aligned blocks."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from graftwork.api import AttentionBackend, AttentionBatch, AttentionContext, LayerKV
from graftwork_attention_triton.online import Shape, Tile, attend_span, start_state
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
        wide = _WIDE if self._gpu.shared_memory > 90_000 else _NARROW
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
        enough = jobs * self.context.spec.num_kv_heads >= self._gpu.processors
        return self._wide if filled and enough else self._narrow

    def attend(self, queries: Tensor, kv: LayerKV, out: Tensor) -> None:
        spec, pages, tile = self.context.spec, self.context.page_table.device, self._tile
        _causal_kernel[(self._num_jobs * spec.num_kv_heads,)](
            queries, kv.keys, kv.values, out, self._jobs, pages, pages.stride(0),
            self._shape.scale, *self._shape.constants, spec.window, tile.rows, tile.keys,
            num_warps=tile.warps, num_stages=tile.stages, **self._gpu.launch,
        )  # fmt: skip


@triton.jit(do_not_specialize=["pages_stride"])
def _causal_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    jobs: tl.tensor,
    page_table: tl.tensor,
    pages_stride: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    SLOT: tl.constexpr = KV_HEADS * HEAD_DIM
    job, kv_head = jobs + tl.program_id(0) // KV_HEADS * 4, tl.program_id(0) % KV_HEADS
    pages = page_table + tl.load(job).to(tl.int64) * pages_stride
    first_query, count, first_position = tl.load(job + 1), tl.load(job + 2), tl.load(job + 3)
    await_inputs(CHAINED)
    if count == 0:
        return

    tokens, heads = tl.arange(0, ROWS) // GROUP, kv_head * GROUP + tl.arange(0, ROWS) % GROUP
    columns = tl.arange(0, WIDTH)[None, :]
    origin = first_query.to(tl.int64) * (SLOT * GROUP)
    cells = (tokens * (SLOT * GROUP) + heads * HEAD_DIM)[:, None] + columns
    real = (tokens < count)[:, None] & (columns < HEAD_DIM)
    tile = tl.load(queries + origin + cells, real, 0.0)
    keys += kv_head * HEAD_DIM
    values += kv_head * HEAD_DIM

    state = start_state(ROWS, WIDTH)
    if WINDOW is None:
        edge = first_position // KEYS * KEYS
        state = attend_span(
            state, tile, keys, values, pages, 0, edge, None, scale,
            SLOT, HEAD_DIM, PAGE, KEYS, RAGGED=False,
        )  # fmt: skip
    else:
        edge = tl.maximum(first_position + 1 - WINDOW, 0) // KEYS * KEYS
    sums, _, total = attend_span(
        state, tile, keys, values, pages, edge, first_position + count, first_position + tokens,
        scale, SLOT, HEAD_DIM, PAGE, KEYS, RAGGED=True, WINDOW=WINDOW,
    )  # fmt: skip
    tl.store(out + origin + cells, sums * (1 / total)[:, None], real)
