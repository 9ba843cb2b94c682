"""A mixture of experts."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from graftwork.api import Conversion, Experts, Matrix, ModelContext, Packing, Recipe, Routing
from graftwork.layers import matrices
from graftwork.layers.blocks import Block
from graftwork.layers.cuts import Cut
from graftwork.layers.matrices import Weight
from graftwork.layers.parts import Linear, RMSNorm
from graftwork.layers.routes import ExpertRoutes
from graftwork.layers.shares import Share, place_in_expert, split_experts

logger = logging.getLogger("graftwork")


def stack_experts(
    context: ModelContext,
    prefix: str,
    count: int,
    hidden: int,
    inner: int,
    activation: str,
    names: tuple[str, str, str] | None = ("gate_proj", "up_proj", "down_proj"),
    *,
    transposed: bool = False,
    interleaved: bool = False,
) -> Experts:
    """Experts without biases, stored stacked as `{prefix}.gate_up_proj` and `{prefix}.down_proj`.

    Given the `names` of the gate, up and down projections, they may also be stored one at a time,
    as `{prefix}.{index}.{name}.weight`. A stack may have its last two dimensions `transposed`, and
    its gate and up rows `interleaved`. A rank holds what `split_experts` gives it.
    """
    (held, own), full = split_experts(context, count, inner), Share.of(hidden)
    [indices] = held.runs
    context.elsewhere.update(f"{prefix}.{i}" for i in range(count) if i not in indices)

    def stack(
        name: str, rows: list[Share], inputs: Share, each: Sequence[str], mixed: bool
    ) -> Weight:
        all_rows, shape = sum(rows[1:], rows[0]), (rows[0].whole, inputs.whole)
        stacked = count, all_rows.whole, inputs.whole
        whole = Matrix(name=f"{prefix}.{name}", shape=stacked, transposed=transposed)
        parts = [
            Cut(Matrix(name=f"{prefix}.{index}.{part}.weight", shape=shape), rows[0], inputs)
            for index in indices
            for part in each
        ]
        paired = Cut(whole, own * 2, inputs, held) if mixed else None
        return _stack(context, Cut(whole, all_rows, inputs, held), parts, paired)

    return Experts(
        gate_up=stack("gate_up_proj", [own, own], full, names[:2] if names else (), interleaved),
        down=stack("down_proj", [full], own, names[2:] if names else (), False),
        activation=activation,
    )


def _stack(context: ModelContext, whole: Cut, parts: list[Cut], paired: Cut | None) -> Weight:
    """`paired` finds this rank's rows in a stack whose gate and up rows alternate."""
    stored_as = whole.matrix
    recipe, *recipes = (matrices.recipe_for(context, cut.matrix) for cut in (whole, *parts))
    packing = _common_packing(whole, [recipe] if recipe or not parts else recipes)
    stacked = matrices.allocate(context, packing, whole.shape)

    def pieces(weight: Weight) -> list[Weight]:
        if not parts:
            return [weight]
        (count, rows, _), height = whole.shape, parts[0].shape[0]
        return [weight[i, at : at + height] for i in range(count) for at in range(0, rows, height)]

    def divide(made: Weight) -> list[Tensor]:
        made = matrices.part_for(stacked, paired or whole, made)
        if paired:
            made = _gates_first(made) if isinstance(made, Tensor) else made.map_rows(_gates_first)
        return [value for piece in pieces(made) for value in matrices.tensors_like(stacked, piece)]

    def divide_plain(stored: Tensor) -> list[Tensor]:
        if not stored_as.transposed:
            return divide(stored)
        values = divide(stored.mT)
        # Without parts, the one weight is a view of the stack that is transposed as well.
        return values if parts else [values[0].mT]

    names: list[str] = []
    places = zip(parts or [whole], recipes or [recipe], pieces(stacked), strict=True)
    for cut, own, place in places:
        matrices.declare(context, cut, own, place)
        names += matrices.tensors_of(cut.matrix.name, place)
    if recipe:
        matrices.follow(context, recipe, names, divide)
    elif not packing:
        context.conversions[stored_as.name] = Conversion(stored_as.plain_shape, names, divide_plain)
    return stacked


def _common_packing(whole: Cut, recipes: Sequence[Recipe | None]) -> Packing | None:
    packing, *others = {matrices.packing_of(whole, recipe) for recipe in recipes}
    if others or (packing and packing.reordered):
        name = whole.matrix.name
        logger.warning("The experts of %s are not packed alike, so they are unpacked.", name)
        return None
    return packing


def _gates_first(stack: Tensor) -> Tensor:
    return torch.cat([stack[:, 0::2], stack[:, 1::2]], dim=1)


class MixtureOfExperts(Block):
    """Norm, router, experts and residual. The router must be `plain`.

    `run(hidden)` may overwrite `hidden` with its result.
    """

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
        self._ranks, group = context.ranks, context.expert_group
        # The shares of an expert are summed, so only one of them has the bias.
        index, _ = place_in_expert(context)
        self.experts = replace(experts, down_bias=None) if index else experts
        self.routes: ExpertRoutes | None = None
        """Internal."""
        if group:
            self.routes = ExpertRoutes(context, group, self.experts, router.outputs, routing.top_k)
        super().__init__(context, reduces=bool(self._ranks or group))

    def run_by_ops(self, hidden: Tensor) -> Tensor:
        x, router = self.norm(hidden), self.router
        logits = x.new_empty(x.shape[0], router.outputs, dtype=torch.float32)
        self._kernels.logits(x, router.plain_weight, logits)
        if router.bias is not None:
            logits.add_(router.bias)
        ids, weights = self._kernels.route(logits, self.routing)
        if self.routes:
            return hidden.add_(self.routes.run(x, ids, weights))
        result = self._kernels.experts(x, ids, weights, self.experts)
        if self._ranks:
            self._ranks.all_reduce(result := result.contiguous())
        return hidden.add_(result)
