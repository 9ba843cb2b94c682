"""Each token through its experts."""

import torch
from torch import Tensor

from graftwork.api import Experts, Platform
from graftwork_kernels_native import ops
from graftwork_kernels_native.projection import Projector


def apply_experts(
    platform: Platform,
    project: Projector,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    experts: Experts,
) -> Tensor:
    gating = ops.Gating(ops.ACTIVATIONS[experts.activation], experts.alpha, experts.limit)
    # With so few choices, tokens seldom meet in an expert.
    are_apart = x.shape[0] == 1 or 2 * ids.numel() <= experts.down.shape[0]
    if are_apart or not platform.allows_host_work():
        inner = project(x, experts.gate_up, experts.gate_up_bias, gating=gating, experts=ids)
        results = project(inner, experts.down, experts.down_bias, experts=ids.view(-1, 1))
    else:
        results = _by_expert(project, x, ids, gating, experts)
    by_token = results.view(*ids.shape, x.shape[1]).float()
    return torch.bmm(weights.unsqueeze(1), by_token).squeeze(1).to(x.dtype)


def _by_expert(
    project: Projector, x: Tensor, ids: Tensor, gating: ops.Gating, experts: Experts
) -> Tensor:
    """A row for each of `ids`. Each expert's weights are read once."""
    ordered, places = ids.flatten().sort()
    rows, start = x[places // ids.shape[1]], 0
    for index, count in enumerate(ordered.bincount().tolist()):
        if not count:
            continue
        own, start = rows[start : start + count], start + count
        gate_up_bias, down_bias = (
            None if bias is None else bias[index]
            for bias in (experts.gate_up_bias, experts.down_bias)
        )
        inner = project(own, experts.gate_up[index], gate_up_bias, gating=gating)
        project(inner, experts.down[index], down_bias, out=own)
    return torch.empty_like(rows).index_copy_(0, places, rows)
