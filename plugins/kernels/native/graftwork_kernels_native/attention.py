"""Paged attention for both phases."""

from array import array
from ctypes import addressof

import torch
from torch import Tensor

from graftwork.api import (
    AttentionBackend,
    AttentionBatch,
    AttentionContext,
    ConfigurationError,
    LayerKV,
)
from graftwork_kernels_native import ops
from graftwork_kernels_native.jobs import decode_jobs, prefill_jobs
from graftwork_kernels_native.library import Library

# The kernel's buffers are on the stack.
_WIDEST_HEAD = 1024


class NativeAttention(AttentionBackend):
    def __init__(self, context: AttentionContext) -> None:
        super().__init__(context)
        if context.dtype not in ops.MODEL_TYPES:
            raise ConfigurationError("It takes only bfloat16 and float32.")
        if context.spec.head_dim > _WIDEST_HEAD:
            raise ConfigurationError(f"It takes heads up to {_WIDEST_HEAD} wide.")
        self._library = Library(context.platform, context.options)
        self._plan = ops.Plan()
        self._parts = torch.empty(0)

    def prepare(self, batch: AttentionBatch) -> None:
        """A CPU has nothing under way, so the plan may point to new arrays."""
        spec, plan = self.context.spec, self._plan
        if self.context.phase == "decode":
            planned = decode_jobs(batch, spec, torch.get_num_threads())
        else:
            planned = prefill_jobs(batch)
        tables = planned.jobs, planned.lone_jobs, planned.members, planned.merges
        self._arrays = [array("i", table) for table in tables]
        addresses = (each.buffer_info()[0] for each in self._arrays)
        plan.jobs, plan.lone_jobs, plan.members, plan.merges = addresses
        plan.num_jobs, plan.num_lone_jobs = len(planned.jobs) // 5, len(planned.lone_jobs) // 5
        plan.num_merges = len(planned.merges) // 3
        needed = planned.num_parts * spec.num_heads * (spec.out_dim + 2)
        if needed > self._parts.numel():
            self._parts = torch.empty(2 * needed, dtype=torch.float32)
            plan.parts = self._parts.data_ptr()

    def attend(self, queries: Tensor, kv: LayerKV, out: Tensor) -> None:
        context, spec, address = self.context, self.context.spec, self._library.address
        pages, queries = context.page_table.device, queries.contiguous()
        if queries.dtype != context.dtype or queries.shape[1:] != (spec.num_heads, spec.head_dim):
            raise ValueError(f"Queries of {queries.dtype} {list(queries.shape)} don't fit {spec}.")
        op = ops.Attend(
            ops.ATTEND,
            ops.TYPES[context.dtype],
            spec.num_heads,
            spec.num_kv_heads,
            spec.head_dim,
            spec.out_dim,
            spec.window or 0,
            spec.scale,
            spec.softcap or 0,
            address(queries),
            address(kv.keys),
            address(kv.values),
            address(kv.sinks),
            address(pages),
            pages.stride(0),
            context.layout.page_size,
            addressof(self._plan),
            address(out),
        )
        self._library.launch(op)
