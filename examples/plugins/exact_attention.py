"""An attention backend that is just the formula in float32, to find out if a kernel is at fault.

If a model's output is wrong with one backend and right with this one, that backend is to blame.
With `compare_attention`, the other runs beside it on the same inputs, and each new worst
disagreement is logged as a warning, with the lengths that caused it. It is slow, and for debugging.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from graftwork.api import (
    AttentionBackend,
    AttentionBatch,
    AttentionContext,
    Capability,
    LayerKV,
    Provider,
    hookimpl,
    option,
)

logger = logging.getLogger("graftwork.exact_attention")

TILE = 128
"""Queries at a time, which bounds the memory for scores."""


@dataclass(frozen=True)
class ExactOptions:
    """Exact attention."""

    compare_attention: str | None = option(None, "An attention backend to check.")
    compare_tolerance: float = option(0.05, "Relative to the largest value.", minimum=0)


@hookimpl
def graftwork_attention_backends() -> Iterator[Provider]:
    # Core refuses a model that needs a capability which isn't declared, such as `SINKS`.
    yield Provider(
        "exact",
        ExactAttention,
        summary="The formula in float32, which can check another backend",
        options=ExactOptions,
        capabilities={Capability.SOFTCAP, Capability.LATENT},
    )


class ExactAttention(AttentionBackend):
    def __init__(self, context: AttentionContext) -> None:
        super().__init__(context)
        name = context.options.compare_attention
        self._other: AttentionBackend | None = context.build(name) if name else None
        self._worst: float = context.options.compare_tolerance

    def prepare(self, batch: AttentionBatch) -> None:
        """Once a step: find where each request's keys are, for all the layers."""
        size, table = self.context.layout.page_size, self.context.page_table.host
        self._requests: list[tuple[slice, Tensor]] = []
        ends = batch.query_lens.cumsum().tolist()
        for row, start, end, length in zip(
            batch.rows, [0, *ends], ends, batch.kv_lens, strict=False
        ):
            positions = np.arange(length)
            slots = table[row, positions // size].astype(np.int64) * size + positions % size
            self._requests.append((slice(start, end), self.context.platform.upload(slots)))
        if self._other:
            self._other.prepare(batch)

    def attend(self, queries: Tensor, kv: LayerKV, out: Tensor) -> None:
        for own, slots in self._requests:
            keys, values = (pool.flatten(0, 1)[slots].float() for pool in (kv.keys, kv.values))
            for start in range(own.start, own.stop, TILE):
                end = min(start + TILE, own.stop)
                seen = len(slots) - (own.stop - end)
                out[start:end] = self._formula(queries[start:end], keys[:seen], values[:seen])
        if self._other:
            self._other.attend(queries, kv, theirs := torch.empty_like(out))
            for own, slots in self._requests:
                self._compare(theirs[own].float(), out[own].float(), len(slots))

    def _formula(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """The queries are those of the last positions."""
        spec = self.context.spec
        grouped = torch.unflatten(queries.float(), 1, (spec.num_kv_heads, -1))
        scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * spec.scale
        if spec.softcap:
            scores = spec.softcap * torch.tanh(scores / spec.softcap)
        positions = torch.arange(len(keys), device=keys.device)
        distance = positions[-len(queries) :, None] - positions
        scores.masked_fill_((distance < 0) | (distance >= (spec.window or len(keys))), -torch.inf)
        return torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), values).flatten(1, 2)

    def _compare(self, theirs: Tensor, ours: Tensor, num_keys: int) -> None:
        gap = float((theirs - ours).abs().nan_to_num(torch.inf).max() / ours.abs().max())
        if gap > self._worst:
            self._worst = gap
            message = "%s is off by %.3g in %s, for %d queries and %d keys."
            name = self.context.options.compare_attention
            logger.warning(message, name, gap, self.context.phase, len(ours), num_keys)
