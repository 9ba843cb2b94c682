"""Prompt chunks are served one at a time, and single queries in groups of similar length."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from graftwork.api import AttentionBackend, AttentionBatch, AttentionContext, LayerKV
from graftwork_attention_torch_native.spans import (
    Span,
    causal_mask,
    find_spans,
    first_visible,
    gather,
)
from graftwork_attention_torch_native.tiles import attend_singles, attend_tile

TILE_QUERIES = 256
# Bounds a tile's memory on devices where PyTorch stores all its scores.
TILE_SCORES = 2**26
# A group's gathered keys should still be in the processor's cache when they are used.
GROUP_KEYS = 4096


class TorchAttention(AttentionBackend):
    def __init__(self, context: AttentionContext) -> None:
        super().__init__(context)
        self._parts: list[_Chunks | _Group] = []

    def prepare(self, batch: AttentionBatch) -> None:
        spans = find_spans(batch, self.context)
        singles = [span for span in spans if span.num_queries == 1]
        self._parts = [_Group(group, self.context) for group in _group_by_length(singles)]
        if chunks := [span for span in spans if span.num_queries > 1]:
            self._parts.append(_Chunks(chunks, self.context))

    def attend(self, queries: Tensor, kv: LayerKV, out: Tensor) -> None:
        for part in self._parts:
            part.attend(queries, kv, out)


class _Chunks:
    """Requests with several queries. Each one's keys are gathered once, and read tile by tile."""

    def __init__(self, spans: list[Span], context: AttentionContext) -> None:
        self._spec = context.spec
        self._spans = [(span, context.platform.upload(span.slots[None])) for span in spans]
        most_keys = max(len(span.slots) for span in spans)
        affordable = max(1, TILE_SCORES // (most_keys * self._spec.num_heads))
        self._tile = min(TILE_QUERIES, affordable, max(span.num_queries for span in spans))
        self._mask = causal_mask(self._tile, most_keys, context)

    def attend(self, queries: Tensor, kv: LayerKV, out: Tensor) -> None:
        for span, slots in self._spans:
            keys, values = gather(kv, slots, self._spec, queries.dtype)
            for own, seen in self._tiles(span):
                visible = keys[:, :, seen], values[:, :, seen]
                out[own] = attend_tile(queries[own], *visible, self._mask, self._spec, kv.sinks)

    def _tiles(self, span: Span) -> Iterator[tuple[slice, slice]]:
        """Each tile's place among the batch's queries, and among the request's gathered keys."""
        shift = span.offset - span.start
        for start in range(span.start, span.end, self._tile):
            end = min(start + self._tile, span.end)
            first_key = first_visible(start, self._spec.window)
            yield (
                slice(start + shift, end + shift),
                slice(first_key - span.first_key, end - span.first_key),
            )


class _Group:
    """Requests with one query each, padded to the longest and served in one call."""

    def __init__(self, spans: list[Span], context: AttentionContext) -> None:
        upload = context.platform.upload
        lengths = np.array([len(span.slots) for span in spans])
        columns = np.arange(lengths.max())
        self._spec = context.spec
        self._offsets = upload(np.array([span.offset for span in spans], dtype=np.int64))
        self._slots = upload(np.stack([span.slots.take(columns, mode="clip") for span in spans]))
        self._mask = upload(columns < lengths[:, None, None, None])

    def attend(self, queries: Tensor, kv: LayerKV, out: Tensor) -> None:
        own = queries.index_select(0, self._offsets)
        keys, values = gather(kv, self._slots, self._spec, queries.dtype)
        attended = attend_singles(own, keys, values, self._mask, self._spec, kv.sinks)
        out.index_copy_(0, self._offsets, attended)


def _group_by_length(spans: list[Span]) -> Iterator[list[Span]]:
    """Sorted by length, so that little of a group is padding."""
    remaining = sorted(spans, key=lambda span: len(span.slots), reverse=True)
    while remaining:
        size = max(1, GROUP_KEYS // len(remaining[0].slots))
        yield remaining[:size]
        remaining = remaining[size:]
