"""A plugin whose model computes nothing, so that a step's time is all the engine's own."""

from collections.abc import Iterator

import torch
from torch import Tensor

from graftwork.api import AttentionSpec, Batch, Model, ModelContext, Provider, hookimpl


class IdleModel(Model):
    def __init__(self, context: ModelContext) -> None:
        super().__init__(context)
        # The attention backend still plans every step for this layer.
        spec = AttentionSpec(num_heads=1, num_kv_heads=1, head_dim=16, scale=1.0)
        context.attention_layers.append(spec)

    def forward(self, batch: Batch) -> Tensor:
        return torch.zeros(len(batch.token_ids), 1, device=self.context.device)

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        out.zero_()


@hookimpl
def graftwork_models() -> Iterator[Provider]:
    yield Provider("idle", IdleModel, handles=lambda architecture: False)
