"""Where a request's queries and keys are.

Only slots that a request has written are ever gathered. Masking the others would not be enough:
they may hold NaN, and zero times NaN is NaN.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graftwork.api import AttentionBatch, AttentionContext, AttentionSpec, LayerKV


@dataclass(frozen=True)
class Span:
    """One request's queries, which are its positions `start` to `end`."""

    start: int
    end: int
    offset: int
    """Where they begin among the batch's queries."""
    slots: NDArray[np.int64]
    """The slots of the positions that any of them can see. The last is that of `end - 1`."""

    @property
    def num_queries(self) -> int:
        return self.end - self.start

    @property
    def first_key(self) -> int:
        return self.end - len(self.slots)

    def slots_of(self, start: int, end: int) -> NDArray[np.int64]:
        """The slots of these positions. One out of sight, to be masked, repeats the nearest."""
        return self.slots.take(np.arange(start, end) - self.first_key, mode="clip")


def find_spans(batch: AttentionBatch, context: AttentionContext) -> list[Span]:
    page_size = context.layout.page_size
    spans, offset = [], 0
    for row, count, end in zip(
        batch.rows.tolist(), batch.query_lens.tolist(), batch.kv_lens.tolist(), strict=True
    ):
        positions = np.arange(first_visible(end - count, context.spec.window), end)
        pages = context.page_table.host[row, positions // page_size].astype(np.int64)
        spans.append(Span(end - count, end, offset, pages * page_size + positions % page_size))
        offset += count
    return spans


def first_visible(position: int, window: int | None) -> int:
    return 0 if window is None else max(0, position - window + 1)


def gather(
    kv: LayerKV, slots: Tensor, spec: AttentionSpec, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Keys and values, each `[requests, kv_heads, keys, width]`, for `[requests, keys]`."""

    def read(pool: Tensor) -> Tensor:
        if pool.dtype == dtype:
            rows = pool.flatten(0, 1).index_select(0, slots.flatten())
        else:  # As bytes, since PyTorch's indexing lacks the 8-bit floats.
            rows = pool.view(torch.uint8).flatten(0, 1).index_select(0, slots.flatten())
            rows = rows.view(pool.dtype).to(dtype)
        return rows.view(*slots.shape, *pool.shape[2:]).transpose(1, 2)

    keys = read(kv.keys)
    return keys, keys[..., : spec.value_dim] if spec.value_dim else read(kv.values)


def causal_mask(num_queries: int, num_keys: int, context: AttentionContext) -> Tensor:
    """What the last queries of a sequence see. Its lower right corner serves any smaller tile."""
    mask = torch.ones(num_queries, num_keys, dtype=torch.bool, device=context.platform.device)
    diagonal, window = num_keys - num_queries, context.spec.window
    mask.tril_(diagonal)
    return mask if window is None else mask.triu_(diagonal - window + 1)
