"""Sends each layer's queries to the right backend for each phase."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from graftwork.api import (
    AttentionBackend,
    AttentionBatch,
    AttentionSpec,
    Capability,
    KVLayout,
    LayerKV,
    PageTable,
    Phase,
    SharedPrefix,
)
from graftwork.runner.replay import Replayer
from graftwork.runner.shared_prefixes import find_shared_prefixes
from graftwork.runner.sizing import MAIN, SLIDING, Sizes
from graftwork.scheduler.plan import StepPlan

BackendFactory = Callable[[Phase, AttentionSpec], tuple[AttentionBackend, Collection[str]]]
"""Gives a backend and its capabilities."""


@dataclass
class _Backends:
    prefill: AttentionBackend
    decode: AttentionBackend
    recordable: bool
    shares: bool


class AttentionRouter:
    """Also owns the KV pool, which holds only the padding page until `allocate` is called."""

    def __init__(
        self,
        specs: Sequence[AttentionSpec],
        build_backend: BackendFactory,
        dtype: torch.dtype,
        layout: KVLayout,
        pages: Sequence[PageTable],
        replayer: Replayer,
        sizes: Sizes,
    ) -> None:
        self._specs = specs
        self._layout = layout
        self._pages = pages[MAIN]
        self.layer_groups = [sizes.group_of(spec) for spec in specs]
        self._num_groups = sizes.num_groups
        self._replayer = replayer
        by_spec = {spec: _build_backends(spec, build_backend) for spec in dict.fromkeys(specs)}
        self._backends = list(by_spec.values())
        self._backends_of = [by_spec[spec] for spec in specs]
        self.finds_prefixes = any(backends.shares for backends in self._backends)
        width = max((spec.num_heads * spec.head_dim for spec in specs), default=0)
        self._queries, self._out = torch.empty(
            2, sizes.max_tokens * width, dtype=dtype, device=self._pages.device.device
        )
        self._num_decoding = 0
        self._reading = False
        self._shared_by: list[int] = []
        self._shared: Sequence[SharedPrefix] = ()
        self.allocate([0] * sizes.num_groups)

    @property
    def page_bytes(self) -> list[int]:
        """For each group of layers."""
        elements = [0] * self._num_groups
        for spec, group in zip(self._specs, self.layer_groups, strict=True):
            elements[group] += _num_pools(spec) * spec.num_kv_heads * spec.head_dim
        return [count * self._layout.page_size * self._layout.dtype.itemsize for count in elements]

    def allocate(self, num_pages: Sequence[int]) -> None:
        """Each group's pages come after the padding page, and the sliding ones before a blank."""

        def layer(spec: AttentionSpec, group: int) -> LayerKV:
            count = num_pages[group] + (2 if group == SLIDING else 1)
            shape = (count, self._layout.page_size, spec.num_kv_heads, spec.head_dim)
            pools = self._out.new_empty(_num_pools(spec), *shape, dtype=self._layout.dtype)
            return LayerKV(pools[0], pools[-1, ..., : spec.out_dim])

        self.kv = list(map(layer, self._specs, self.layer_groups))
        self.clear_blank_pages()

    def clear_blank_pages(self) -> None:
        """Page 0 can't stand for freed pages, since padding may write NaN there."""
        for kv, group in zip(self.kv, self.layer_groups, strict=True):
            if group == SLIDING:
                kv.keys[-1].zero_()
                kv.values[-1].zero_()

    def prepare(self, plan: StepPlan, size: int) -> Hashable:
        """Plan a step of `size` tokens, and return what a recording of it depends on."""
        if plan.admissions:
            self._shared_by = []
        self._reading = bool(plan.chunks)
        self._num_decoding = len(plan.rows) if plan.chunks else size
        variants = self._prepare_decode(plan) if plan.rows else ()
        if not plan.chunks:
            return variants
        rows, starts, counts = np.array(
            list(zip(*((c.row, c.start, c.num_tokens) for c in plan.chunks), strict=True)), np.int32
        )
        batch = AttentionBatch(
            rows=rows, query_lens=counts, kv_lens=starts + counts, num_padded=size - len(plan.rows)
        )
        for backends in self._backends:
            backends.prefill.prepare(batch)
        return None

    def attend(self, layer: int, queries: Tensor, sinks: Tensor | None = None) -> Tensor:
        tokens, heads, _ = queries.shape
        width = self._specs[layer].out_dim
        out: Tensor = self._out[: tokens * heads * width].view(tokens, heads, width)
        if self._replayer.recording and (self._reading or not self._backends_of[layer].recordable):
            # A fixed copy, so that the recording needn't keep each layer's queries alive.
            queries = self._queries[: queries.numel()].view_as(queries).copy_(queries)
            self._replayer.recorder.interrupt(partial(self._attend, layer, queries, sinks, out))
        else:
            self._attend(layer, queries, sinks, out)
        return out

    def _attend(self, layer: int, queries: Tensor, sinks: Tensor | None, out: Tensor) -> None:
        backends, kv, split = self._backends_of[layer], self.kv[layer], self._num_decoding
        if sinks is not None:
            kv = replace(kv, sinks=sinks)
        if not self._reading:
            backends.decode.attend(queries, kv, out)
        elif not split:
            backends.prefill.attend(queries, kv, out)
        else:
            backends.decode.attend(queries[:split], kv, out[:split])
            backends.prefill.attend(queries[split:], kv, out[split:])

    def _prepare_decode(self, plan: StepPlan) -> Hashable:
        rows, positions = np.array([plan.rows, plan.positions], np.int32)
        if self.finds_prefixes and plan.rows != self._shared_by:
            self._shared_by = plan.rows
            self._shared = find_shared_prefixes(
                self._pages.host, rows, positions, self._layout.page_size
            )
        batch = partial(
            AttentionBatch,
            rows=rows,
            query_lens=np.ones(len(rows), np.int32),
            kv_lens=positions + 1,
            num_padded=self._num_decoding,
        )
        return tuple(
            backends.decode.prepare(batch(shared=self._shared if backends.shares else ()))
            for backends in self._backends
        )


def _num_pools(spec: AttentionSpec) -> int:
    return 1 if spec.value_dim else 2


def _build_backends(spec: AttentionSpec, build_backend: BackendFactory) -> _Backends:
    prefill, _ = build_backend("prefill", spec)
    decode, capabilities = build_backend("decode", spec)
    shares = Capability.SHARED_PREFIXES in capabilities and decode.wants_shared and not spec.window
    return _Backends(prefill, decode, Capability.RECORDABLE in capabilities, shares)
