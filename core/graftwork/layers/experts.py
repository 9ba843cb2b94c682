"""A mixture of experts."""

import torch
from torch import Tensor

from graftwork.api import ModelContext
from graftwork.api.kernels import Experts, Routing
from graftwork.layers.blocks import Block
from graftwork.layers.parts import Linear, RMSNorm


class MixtureOfExperts(Block):
    """Norm, router, experts and residual. `run(hidden)` may overwrite `hidden` with its result."""

    def __init__(
        self,
        context: ModelContext,
        *,
        norm: RMSNorm,
        router: Linear,
        routing: Routing,
        experts: Experts,
    ) -> None:
        self.norm = norm
        self.router = router
        self.routing = routing
        self.experts = experts
        super().__init__(context)

    def run_by_ops(self, hidden: Tensor) -> Tensor:
        x, router = self.norm(hidden), self.router
        logits = x.new_empty(x.shape[0], router.weight.shape[0], dtype=torch.float32)
        self._kernels.logits(x, router.weight, logits)
        if router.bias is not None:
            logits.add_(router.bias)
        ids, weights = self._kernels.route(logits, self.routing)
        return hidden.add_(self._kernels.experts(x, ids, weights, self.experts))
