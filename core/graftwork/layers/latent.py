"""Attention that caches one compressed vector a token, shared by all the heads."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graftwork.api import AttentionSpec, Batch, ModelContext
from graftwork.layers.blocks import Block
from graftwork.layers.parts import Linear, RMSNorm, Rotary
from graftwork.layers.pool import store_in_pool


class LatentAttention(Block):
    """`run(hidden, batch)` writes KV, attends, and returns `[tokens, num_heads * value_dim]`.

    `query` runs in order, and gives each head a plain part and then a rotated one. `compress` gives
    the latent, then the rotated part of the key. `expand` maps the latent to each head's plain key
    and then its value. It is applied to the queries and the results instead, so that full keys and
    values never exist, and so must be `plain`. `interleaved` means
    that neighbouring elements form the rotated pairs.
    """

    def __init__(
        self,
        context: ModelContext,
        *,
        num_heads: int,
        value_dim: int,
        scale: float,
        norm: RMSNorm,
        query: Sequence[Linear | RMSNorm],
        compress: Linear,
        latent_norm: RMSNorm,
        expand: Linear,
        rotary: Rotary,
        interleaved: bool,
    ) -> None:
        self.norm = norm
        self.query = query
        self.compress = compress
        self.latent_norm = latent_norm
        self.rotary = rotary
        self.interleaved = interleaved
        rank = expand.inputs
        by_head = expand.plain_weight.view(num_heads, -1, rank)
        self.to_keys, self.to_values = by_head[:, :-value_dim], by_head[:, -value_dim:]
        width = compress.outputs
        self.spec = AttentionSpec(
            num_heads=num_heads, num_kv_heads=1, head_dim=width, value_dim=rank, scale=scale
        )
        self.layer = len(context.attention_layers)
        context.attention_layers.append(self.spec)
        super().__init__(context)

    def run_by_ops(self, hidden: Tensor, batch: Batch) -> Tensor:
        x = self.norm(hidden)
        self._write_latent(x, batch)
        attended = batch.attend(self.layer, self._queries(x, batch))
        return _by_head(attended, self.to_values.mT).flatten(1)

    def _write_latent(self, x: Tensor, batch: Batch) -> None:
        latent, rest = self.compress(x).unsqueeze(1).tensor_split([self.spec.out_dim], dim=-1)
        keys = torch.cat([self.latent_norm(latent), self._rotate(rest, batch)], dim=-1)
        store_in_pool(batch.kv[self.layer].keys, batch.slots[self.layer].long(), keys)

    def _queries(self, x: Tensor, batch: Batch) -> Tensor:
        for layer in self.query:
            x = layer(x)
        heads = torch.unflatten(x, 1, (self.spec.num_heads, -1))
        plain, rest = heads.tensor_split([self.to_keys.shape[1]], dim=-1)
        return torch.cat([_by_head(plain, self.to_keys), self._rotate(rest, batch)], dim=-1)

    def _rotate(self, x: Tensor, batch: Batch) -> Tensor:
        if self.interleaved:
            # Queries and keys are reordered alike, which leaves their products as they were.
            x = torch.cat([x[..., 0::2], x[..., 1::2]], dim=-1)
        return self.rotary(x, batch.positions)


def _by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """`[tokens, heads, in]` times `[heads, in, out]`."""
    return torch.bmm(x.transpose(0, 1), matrices).transpose(0, 1)
