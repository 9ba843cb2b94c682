"""Attention whose result for a token doesn't depend on its batch, its chunk or its phase.

Sequences are cut into tiles at fixed positions. Whichever of a tile's queries a step holds, the
whole tile is computed, so a token is always the same row of a problem of the same shape.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from graftwork.api import AttentionBackend, AttentionBatch, AttentionContext, LayerKV
from graftwork_attention_torch_native.spans import (
    Span,
    causal_mask,
    find_spans,
    first_visible,
    gather,
)
from graftwork_attention_torch_native.tiles import attend_tile

TILE_QUERIES = 16


@dataclass(frozen=True)
class _Tile:
    in_batch: slice
    """The queries that this step holds, among those of the batch."""
    in_tile: slice
    """The same queries, among those of the tile."""
    slots: Tensor


class DeterministicAttention(AttentionBackend):
    def __init__(self, context: AttentionContext) -> None:
        super().__init__(context)
        self._tiles: list[_Tile] = []

    def prepare(self, batch: AttentionBatch) -> None:
        self._tiles = [tile for span in find_spans(batch, self.context) for tile in self._cut(span)]
        most_keys = max((tile.slots.shape[1] for tile in self._tiles), default=0)
        self._mask = causal_mask(TILE_QUERIES, most_keys, self.context)

    def attend(self, queries: Tensor, kv: LayerKV, out: Tensor) -> None:
        spec = self.context.spec
        for tile in self._tiles:
            whole = queries.new_zeros(TILE_QUERIES, *queries.shape[1:])
            whole[tile.in_tile] = queries[tile.in_batch]
            keys, values = gather(kv, tile.slots, spec, queries.dtype)
            attended = attend_tile(whole, keys, values, self._mask, spec, kv.sinks)
            out[tile.in_batch] = attended[tile.in_tile]

    def _cut(self, span: Span) -> Iterator[_Tile]:
        window, shift = self.context.spec.window, span.offset - span.start
        corners = range(span.start - span.start % TILE_QUERIES, span.end, TILE_QUERIES)
        first_key = first_visible(corners.start, window)
        slots = self.context.platform.upload(span.slots_of(first_key, corners[-1] + TILE_QUERIES))
        for corner in corners:
            start, end = max(corner, span.start), min(corner + TILE_QUERIES, span.end)
            seen = slice(
                first_visible(corner, window) - first_key, corner + TILE_QUERIES - first_key
            )
            yield _Tile(
                in_batch=slice(start + shift, end + shift),
                in_tile=slice(start - corner, end - corner),
                slots=slots[None, seen],
            )
