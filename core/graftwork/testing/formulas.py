"""Attention, experts and recurrences as their contracts define them, written for clarity alone."""

import math

import torch
from torch import Tensor

from graftwork.api import AttentionSpec
from graftwork.api.kernels import Experts, Routing


def plain_attention(
    spec: AttentionSpec, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None
) -> Tensor:
    """For the queries at the last positions of one sequence. All are `[tokens, heads, width]`."""
    if spec.value_dim:
        values = keys[..., : spec.value_dim]
    grouped = queries.reshape(len(queries), spec.num_kv_heads, -1, spec.head_dim)
    scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * spec.scale
    if spec.softcap:
        scores = spec.softcap * torch.tanh(scores / spec.softcap)
    positions = torch.arange(len(keys), device=keys.device)
    age = positions[-len(queries) :, None] - positions
    scores = scores.masked_fill((age < 0) | (age >= (spec.window or len(keys))), -math.inf)
    total = scores.logsumexp(dim=-1, keepdim=True)
    if sinks is not None:
        total = torch.logaddexp(total, sinks.view(spec.num_kv_heads, -1, 1, 1))
    return torch.einsum("hgqk,khd->qhgd", (scores - total).exp(), values).flatten(1, 2)


def plain_gate(x: Tensor, activation: str) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    share = {
        "silu": torch.sigmoid(gate),
        "gelu": (1 + torch.erf(gate / math.sqrt(2))) / 2,
        "gelu_tanh": (1 + torch.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))) / 2,
    }
    return gate * share[activation] * up


def plain_route(logits: Tensor, routing: Routing) -> Tensor:
    """Each token's weight for every expert, which is zero unless the expert is chosen."""
    scores = logits.softmax(-1) if routing.scoring == "softmax" else logits.sigmoid()
    ranks = scores if routing.bias is None else scores + routing.bias
    groups = ranks.view(len(ranks), routing.num_groups, -1)
    merits = groups.sort().values[..., -routing.group_best :].sum(-1, keepdim=True)
    ranks = groups.where(_among_best(merits, routing.top_groups), -math.inf).flatten(1)
    weights = scores * _among_best(ranks, routing.top_k)
    return routing.scale * weights / (weights.sum(-1, keepdim=True) if routing.renormalize else 1)


def plain_experts(x: Tensor, weights: Tensor, experts: Experts) -> Tensor:
    """`weights` is `[tokens, experts]`."""
    projected = torch.einsum("th,eih->tei", x, experts.gate_up)
    if experts.gate_up_bias is not None:
        projected += experts.gate_up_bias
    if experts.activation == "clamped_silu":
        gate, up = projected.chunk(2, dim=-1)
        gate, up = gate.clamp(max=experts.limit), up.clamp(-experts.limit, experts.limit)
        inner = gate * torch.sigmoid(experts.alpha * gate) * (up + 1)
    else:
        inner = plain_gate(projected, experts.activation)
    results = torch.einsum("tei,ehi->teh", inner, experts.down)
    if experts.down_bias is not None:
        results += experts.down_bias
    return torch.einsum("te,teh->th", weights, results)


def plain_conv(x: Tensor, weight: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """One token's result, and the state after it."""
    window = torch.cat([state, x[None]])
    total = (window * weight.T).sum(0)
    return total * total.sigmoid(), window[1:]


def plain_delta(qkv: Tensor, gates: Tensor, decay: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """One token's result, and the state after it."""
    heads, key_dim, value_dim = state.shape
    qk = qkv[: -heads * value_dim].view(2, -1, key_dim)
    qk = qk / (qk.square().sum(-1, keepdim=True) + 1e-6).sqrt()
    q, k = qk.repeat_interleave(heads // qk.shape[1], dim=1)
    v, (b, a) = qkv[-heads * value_dim :].view(heads, -1), gates.view(2, heads)
    state = state * (-decay[0].exp() * (a + decay[1]).exp().log1p()).exp()[:, None, None]
    error = v - torch.einsum("hk,hkv->hv", k, state)
    state = state + torch.einsum("h,hk,hv->hkv", b.sigmoid(), k, error)
    return torch.einsum("hk,hkv->hv", q, state).flatten() / math.sqrt(key_dim), state


def _among_best(x: Tensor, count: int) -> Tensor:
    return x >= x.sort(dim=1).values[:, -count, None]
