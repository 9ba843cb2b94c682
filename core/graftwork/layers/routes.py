"""A layer's experts when other ranks hold some of them, or bring other tokens."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from graftwork.api import Experts, ModelContext, RoutedTokens
from graftwork.api.exchange import ExpertGroup
from graftwork.layers.shares import deal_experts


class ExpertRoutes:
    def __init__(
        self, context: ModelContext, group: ExpertGroup, experts: Experts, count: int, top_k: int
    ) -> None:
        self._context = context
        self._group = group
        self._experts = experts
        self._top_k = top_k
        self._held = deal_experts(group, count)
        self._own = self._held[group.exchange.context.ranks.rank]
        recorder = context.kernels.context.platform.recorder
        sizes = (*recorder.decode_sizes, *recorder.mixed_sizes) if recorder else ()
        self._most_recorded = max(sizes, default=0)

    def run(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        count = len(x)
        if (lacking := self._group.num_tokens - count) > 0:
            pad = partial(functional.pad, pad=(0, 0, 0, lacking))
            x, ids, weights = pad(x), pad(ids, value=-1), pad(weights)
        may_wait = len(x) > self._most_recorded
        tokens = RoutedTokens(
            x=x,
            ids=ids,
            weights=weights,
            held=self._held,
            compute=self._compute_own if may_wait else self._compute_masked,
            may_wait=may_wait,
        )
        return self._group.exchange.run(tokens)[:count]

    def serve_others(self) -> None:
        """Take part in a step without a token."""
        empty = partial(torch.empty, device=self._context.device)
        self.run(
            empty(0, self._experts.down.shape[1], dtype=self._context.dtype),
            empty(0, self._top_k, dtype=torch.int32),
            empty(0, self._top_k, dtype=torch.float32),
        )

    def _is_own(self, ids: Tensor) -> Tensor:
        return (ids >= self._own.start) & (ids < self._own.stop)

    def _compute_own(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Each choice of an expert here becomes a token of its own."""
        rows, seats = self._is_own(ids).nonzero().unbind(1)
        total = x.new_zeros(x.shape, dtype=torch.float32)
        if len(rows):
            local = ids[rows, seats][:, None] - self._own.start
            shares = weights[rows, seats][:, None]
            parts = self._context.kernels.experts(x[rows], local, shares, self._experts)
            total.index_add_(0, rows, parts.float())
        return total.to(x.dtype)

    def _compute_masked(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Other choices repeat one of the token's own with no weight, and so read nothing more."""
        is_own = self._is_own(ids)
        local = (ids - self._own.start).where(is_own, 0)
        local = local.where(is_own, local.amax(1, keepdim=True))
        result = self._context.kernels.experts(x, local, weights.where(is_own, 0), self._experts)
        return result.where(is_own.any(1, keepdim=True), 0).contiguous()
