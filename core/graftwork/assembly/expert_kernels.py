"""`moe_runner_backend`: one kernel provider for the experts, and another for all else."""

from collections.abc import Callable

from torch import Tensor

from graftwork.api import Experts, KernelContext, Kernels, Routing
from graftwork.layers import MixtureOfExperts


class WithExpertsFrom(Kernels):
    def __init__(self, context: KernelContext, chosen: Kernels) -> None:
        super().__init__(context)
        self._chosen = chosen

    def claim(self, block: object) -> Callable[..., Tensor] | None:
        return (self._chosen if isinstance(block, MixtureOfExperts) else self.fallback).claim(block)

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        return self._chosen.route(logits, routing)

    def experts(self, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts) -> Tensor:
        return self._chosen.experts(x, ids, weights, experts)
