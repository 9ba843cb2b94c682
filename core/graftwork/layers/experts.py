"""A mixture of experts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graftwork.api import ModelContext
from graftwork.api.kernels import Experts, Routing
from graftwork.api.models import Conversion
from graftwork.layers.blocks import Block
from graftwork.layers.parts import Linear, RMSNorm


def stack_experts(
    context: ModelContext,
    prefix: str,
    count: int,
    hidden: int,
    inner: int,
    activation: str,
    names: tuple[str, str, str] | None = ("gate_proj", "up_proj", "down_proj"),
) -> Experts:
    """Experts without biases, stored stacked as `{prefix}.gate_up_proj` and `{prefix}.down_proj`.

    Given the `names` of the gate, up and down projections, they may also be stored one at a time,
    as `{prefix}.{index}.{name}.weight`.
    """
    gate_up, down = (
        torch.empty(count, *shape, dtype=context.dtype, device=context.device)
        for shape in ((2 * inner, hidden), (hidden, inner))
    )

    def declare(name: str, stacked: Tensor, projections: Sequence[str]) -> None:
        def split(whole: Tensor) -> list[Tensor]:
            return [part for expert in whole for part in expert.chunk(len(projections))]

        parts = [f"{prefix}.{index}.{p}.weight" for index in range(count) for p in projections]
        if parts:
            context.weights.update(zip(parts, split(stacked), strict=True))
            context.conversions[name] = Conversion(stacked.shape, parts, split)
        else:
            context.weights[name] = stacked

    declare(f"{prefix}.gate_up_proj", gate_up, names[:2] if names else ())
    declare(f"{prefix}.down_proj", down, names[2:] if names else ())
    return Experts(gate_up=gate_up, down=down, activation=activation)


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
