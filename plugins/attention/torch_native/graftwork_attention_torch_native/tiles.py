"""Attention over gathered keys and values, each `[requests, kv_heads, keys, width]`."""

import torch
from torch import Tensor
from torch.nn import functional

from graftwork.api import AttentionSpec


def attend_tile(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    spec: AttentionSpec,
    sinks: Tensor | None,
) -> Tensor:
    """For one request's `[queries, heads, head_dim]`, at the last positions of its keys."""
    by_head = queries.transpose(0, 1).unsqueeze(0)
    mask = mask[-queries.shape[0] :, -keys.shape[2] :]
    if spec.needs:
        attended = _by_scores(by_head, keys, values, mask, spec, sinks)
    else:
        attended = functional.scaled_dot_product_attention(
            by_head, keys, values, attn_mask=mask, scale=spec.scale, enable_gqa=True
        )
    return attended[0].transpose(0, 1)


def attend_singles(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    spec: AttentionSpec,
    sinks: Tensor | None,
) -> Tensor:
    """For `[requests, heads, head_dim]`, one query of each request."""
    if spec.needs:
        return _by_scores(queries.unsqueeze(2), keys, values, mask, spec, sinks).squeeze(2)
    # The heads that share a KV head pose as its queries, so its keys are read only once.
    grouped = queries.view(queries.shape[0], spec.num_kv_heads, -1, spec.head_dim)
    attended = functional.scaled_dot_product_attention(
        grouped, keys, values, attn_mask=mask, scale=spec.scale
    )
    return attended.reshape(queries.shape)


def _by_scores(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    spec: AttentionSpec,
    sinks: Tensor | None,
) -> Tensor:
    """What PyTorch's fused attention can't do, for `[requests, heads, queries, head_dim]`."""
    leading, by_kv_head = queries.shape[:3], keys.shape[:2]
    scores = queries.float().reshape(*by_kv_head, -1, spec.head_dim) @ keys.float().mT
    scores = scores.view(*leading, -1).mul_(spec.scale)
    if spec.softcap:
        scores.div_(spec.softcap).tanh_().mul_(spec.softcap)
    scores.masked_fill_(~mask, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(*leading, 1)], dim=-1)
    weights = scores.softmax(-1)[..., : keys.shape[2]]
    attended = weights.reshape(*by_kv_head, -1, keys.shape[2]) @ values.float()
    return attended.view(*leading, -1).to(queries.dtype)
