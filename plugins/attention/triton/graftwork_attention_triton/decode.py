"""Attention for one query a request, with long contexts split and common prefixes read once."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from graftwork.api import AttentionBackend, AttentionBatch, AttentionContext, LayerKV, SharedPrefix
from graftwork_attention_triton import SharingOptions
from graftwork_attention_triton.decode_kernels import own_kernel, shared_kernel
from graftwork_attention_triton.online import Shape, Tile
from graftwork_attention_triton.planning import (
    OWN_FIELDS,
    SHARED_FIELDS,
    OwnJobs,
    SharedPlan,
    Sharing,
)
from graftwork_kernels_triton.device import ceil_div, describe, power_of_two

_OWN = Tile(rows=16, keys=64, warps=2, stages=3)
_SHARED = Tile(rows=64, keys=64, warps=4, stages=3)
_OWN_PROGRAMS_PER_PROCESSOR = 4
_SHARED_PROGRAMS_PER_PROCESSOR = 2


class DecodeAttention(AttentionBackend):
    def __init__(self, context: AttentionContext) -> None:
        super().__init__(context)
        spec, device = context.spec, context.platform.device
        options: SharingOptions = context.options
        self._gpu = gpu = describe(device)
        self._shape = shape = Shape(context, gpu)
        self._own_tile, self._shared_tile = shape.fit(_OWN), shape.fit(_SHARED)
        spare_jobs = ceil_div(gpu.processors * _OWN_PROGRAMS_PER_PROCESSOR, shape.num_groups)
        self._own = OwnJobs(self._own_tile.keys, spare_jobs)
        self.wants_shared = spec.window is None and not options.disable_shared_prefix_attention
        self._sharing = Sharing(
            members_per_job=self._shared_tile.rows // shape.group,
            block=self._shared_tile.keys,
            jobs_at_once=max(
                gpu.processors * _SHARED_PROGRAMS_PER_PROCESSOR // shape.num_groups, 1
            ),
            max_parts=4 * context.max_requests + 1024 if self.wants_shared else 0,
            min_saving=options.shared_prefix_min_saving,
        )

        def integers(*size: int) -> Tensor:
            return torch.zeros(size, dtype=torch.int32, device=device)

        most_jobs, shared_parts = context.max_tokens + spare_jobs, self._sharing.max_parts
        self._own_jobs = integers(most_jobs, OWN_FIELDS)
        self._arrivals = integers(context.max_tokens, shape.num_groups)
        self._shared_jobs = integers(1 + shared_parts * SHARED_FIELDS)
        """Their number, then the jobs."""
        self._members = integers(shared_parts, 2)
        size = (shared_parts + most_jobs, spec.num_heads)
        self._part_weights = torch.empty(size, dtype=torch.float32, device=device)
        self._part_results = self._part_weights.new_empty(*size, shape.width)
        self._planned_for: tuple[Sequence[SharedPrefix], bytes] = ((), b"")
        self._shared: SharedPlan | None = None

    def prepare(self, batch: AttentionBatch) -> bool:
        if self.wants_shared:
            self._plan_shared(batch)
        ends, window = batch.kv_lens, self.context.spec.window
        starts = self._shared.covered if self._shared else np.maximum(ends - (window or ends), 0)
        jobs = self._own.plan(batch.rows, starts, ends, self._shared, batch.num_padded)
        self._num_jobs = len(jobs)
        self.context.platform.upload(jobs, self._own_jobs[: len(jobs)])
        return self._shared is not None

    def _plan_shared(self, batch: AttentionBatch) -> None:
        """Most steps have the groups of the step before."""
        rows = batch.rows.tobytes()
        if batch.shared is self._planned_for[0] and rows == self._planned_for[1]:
            return
        self._planned_for = batch.shared, rows
        self._shared = plan = self._sharing.plan(batch.shared, batch.rows) if batch.shared else None
        if plan:
            jobs = np.concatenate([[len(plan.jobs)], plan.jobs.ravel()], dtype=np.int32)
            self.context.platform.upload(jobs, self._shared_jobs[: len(jobs)])
            self.context.platform.upload(plan.members, self._members[: len(plan.members)])

    def attend(self, queries: Tensor, kv: LayerKV, out: Tensor) -> None:
        shape, pages = self._shape, self.context.page_table.device
        common = (
            queries, *shape.pools(kv), self._part_results, self._part_weights,
            pages, pages.stride(0), shape.scale,
        )  # fmt: skip
        if self._shared:
            tile = self._shared_tile
            shared_kernel[(self._sharing.jobs_at_once * shape.num_groups,)](
                *common, self._shared_jobs, self._members, shape.form, tile.rows, tile.keys,
                num_warps=tile.warps, num_stages=tile.stages, **self._gpu.launch,
            )  # fmt: skip
        tile = self._own_tile
        own_kernel[(self._num_jobs * shape.num_groups,)](
            *common, self._own_jobs, self._arrivals, kv.sinks, out, self._sharing.max_parts,
            shape.form, power_of_two(shape.group), tile.rows, tile.keys,
            num_warps=tile.warps, num_stages=tile.stages, **self._gpu.launch,
        )  # fmt: skip
