"""Chooses each token's experts, and lists the choices by expert."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graftwork.api import Routing
from graftwork_kernels_triton.device import Gpu, await_inputs, power_of_two


@triton.jit
def _keep_best_groups(
    ranks: tl.tensor,
    SIZE: tl.constexpr,
    GROUP_LANES: tl.constexpr,
    GROUP_BEST: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
) -> tl.tensor:
    experts, groups = tl.arange(0, ranks.shape[0])[None, :], tl.arange(0, GROUP_LANES)
    belongs = experts // SIZE == groups[:, None]
    members = tl.where(belongs, ranks[None, :], -float("inf"))
    merits, best = tl.max(members, 1, return_indices=True)
    if GROUP_BEST == 2:
        merits += tl.max(tl.where(experts == best[:, None], -float("inf"), members), 1)
    ties = (merits[None, :] == merits[:, None]) & (groups[None, :] < groups[:, None])
    ahead = tl.sum(((merits[None, :] > merits[:, None]) | ties).to(tl.int32), 1)
    return tl.max(tl.where((ahead < TOP_GROUPS)[:, None], members, -float("inf")), 0)


@triton.jit
def _route_kernel(
    logits: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    stride: tl.tensor,
    scale: tl.tensor,
    EXPERTS: tl.constexpr,
    LANES: tl.constexpr,
    TOP_K: tl.constexpr,
    SEATS: tl.constexpr,
    SOFTMAX: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_LANES: tl.constexpr,
    GROUP_BEST: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    token, experts, seats = tl.program_id(0), tl.arange(0, LANES), tl.arange(0, SEATS)
    real = experts < EXPERTS
    await_inputs(CHAINED)
    values = tl.load(logits + token * stride + experts, real, -float("inf"))
    if SOFTMAX:
        scores = tl.exp(values - tl.max(values))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(values)
    # Padding may be NaN, and must still choose real experts.
    ranks = tl.where(scores == scores, scores, 0.0)
    if bias is not None:
        ranks += tl.load(bias + experts, real, 0.0)
    ranks = tl.where(real, ranks, -float("inf"))
    if TOP_GROUPS < GROUPS:
        ranks = _keep_best_groups(ranks, EXPERTS // GROUPS, GROUP_LANES, GROUP_BEST, TOP_GROUPS)
    chosen = tl.zeros((SEATS,), tl.int32)
    for seat in tl.static_range(TOP_K):
        best = tl.argmax(ranks, 0)
        chosen = tl.where(seats == seat, tl.minimum(best, EXPERTS - 1), chosen)
        ranks = tl.where(experts == best, -float("inf"), ranks)
    shares = tl.where(seats < TOP_K, tl.gather(scores, chosen, 0), 0.0)
    if RENORMALIZE:
        shares /= tl.sum(shares) + 1e-20
    tl.store(ids + token * TOP_K + seats, chosen, seats < TOP_K)
    tl.store(weights + token * TOP_K + seats, shares * scale, seats < TOP_K)


def route(gpu: Gpu, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    weights = logits.new_empty(tokens, routing.top_k)
    ids = torch.empty_like(weights, dtype=torch.int32)
    _route_kernel[(tokens,)](
        logits, routing.bias, ids, weights, logits.stride(0), float(routing.scale),
        experts, power_of_two(experts), routing.top_k, power_of_two(routing.top_k),
        routing.scoring == "softmax", routing.renormalize,
        routing.num_groups, power_of_two(routing.num_groups), routing.group_best,
        routing.top_groups, num_warps=1, **gpu.launch,
    )  # fmt: skip
    return ids, weights


@triton.jit(do_not_specialize=["num_choices"])
def _sort_kernel(
    ids: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    num_choices: tl.tensor,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program to each expert counts the choices before its own, and then lists those."""
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    await_inputs(CHAINED)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, num_choices, BLOCK):
        block = tl.load(ids + first + lanes, first + lanes < num_choices, expert)
        earlier += (block < expert).to(tl.int32)
    start = tl.sum(earlier)
    end = start
    for first in range(0, num_choices, BLOCK):
        own = tl.load(ids + first + lanes, first + lanes < num_choices, -1) == expert
        tl.store(order + end + tl.cumsum(own.to(tl.int32), 0) - 1, first + lanes, own)
        end += tl.sum(own.to(tl.int32))
    tl.store(counts + expert, end - start)


def sort_choices(gpu: Gpu, ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    """The indices of the flattened `ids` in the order of their experts, and each expert's count."""
    order, counts = ids.new_empty(ids.numel()), ids.new_empty(num_experts)
    _sort_kernel[(num_experts,)](ids, order, counts, ids.numel(), 2048, num_warps=8, **gpu.launch)
    return order, counts
