"""Runs of layers that a kernel provider may claim. `hidden` is always the residual stream."""

from collections.abc import Callable

import torch
from torch import Tensor

from graftwork.api import AttentionSpec, Batch, ModelContext
from graftwork.layers.parts import Linear, RMSNorm, Rotary


class Block:
    """Call `run`: it is a provider's fused code if one has claimed the block, else `run_by_ops`.

    Fused code knows of no `delta`, so an adapter backend replaces `run` where it sets one. Nor
    does it know of ranks, so a block that sums over them is not offered.
    """

    run_by_ops: Callable[..., Tensor]

    def __init__(self, context: ModelContext, *, reduces: bool = False) -> None:
        self._kernels = context.kernels
        linears = (part for part in vars(self).values() if isinstance(part, Linear))
        offered = not reduces and all(linear.is_simple for linear in linears)
        self.run = (context.kernels.claim(self) if offered else None) or self.run_by_ops
        context.adaptable.append(self)


class AttentionInput(Block):
    """Norm, QKV projection, per-head norms if any, rotary and KV write.

    `run(hidden, batch)` returns the queries, to be passed to `batch.attend(block.layer, ...)`.
    """

    def __init__(
        self,
        context: ModelContext,
        spec: AttentionSpec,
        *,
        norm: RMSNorm,
        qkv: Linear,
        rotary: Rotary,
        query_norm: RMSNorm | None = None,
        key_norm: RMSNorm | None = None,
    ) -> None:
        self.spec = spec
        self.norm = norm
        self.qkv = qkv
        self.rotary = rotary
        self.query_norm = query_norm
        self.key_norm = key_norm
        self.layer = len(context.attention_layers)
        context.attention_layers.append(spec)
        super().__init__(context)

    def run_by_ops(self, hidden: Tensor, batch: Batch) -> Tensor:
        spec = self.spec
        heads = torch.unflatten(self.qkv(self.norm(hidden)), 1, (-1, spec.head_dim))
        queries, keys, values = heads.split_with_sizes(
            [spec.num_heads, spec.num_kv_heads, spec.num_kv_heads], dim=1
        )
        if self.query_norm:
            queries = self.query_norm(queries)
        if self.key_norm:
            keys = self.key_norm(keys)
        keys = self.rotary(keys, batch.positions)
        self._kernels.write_kv(keys, values, batch.kv[self.layer], batch.slots[self.layer])
        return self.rotary(queries, batch.positions)


class GatedProjection(Block):
    """Norm, the stacked gate and up projections, and the gate: `run(hidden)`."""

    def __init__(
        self, context: ModelContext, *, norm: RMSNorm, gate_up: Linear, activation: str
    ) -> None:
        self.norm = norm
        self.gate_up = gate_up
        self.activation = activation
        super().__init__(context)

    def run_by_ops(self, hidden: Tensor) -> Tensor:
        return self._kernels.gate(self.gate_up(self.norm(hidden)), self.activation)


class ResidualProjection(Block):
    """`run(x, hidden)` returns `hidden + linear(x)`, and may overwrite `hidden` to do so."""

    def __init__(self, context: ModelContext, linear: Linear) -> None:
        self.linear = linear
        super().__init__(context)

    def run_by_ops(self, x: Tensor, hidden: Tensor) -> Tensor:
        return hidden.add_(self.linear(x))


class NormedResidualProjection(Block):
    """`run(x, hidden)` returns `hidden + norm(linear(x))`, and may overwrite `hidden` to do so."""

    def __init__(self, context: ModelContext, linear: Linear, norm: RMSNorm) -> None:
        self.linear = linear
        self.norm = norm
        super().__init__(context)

    def run_by_ops(self, x: Tensor, hidden: Tensor) -> Tensor:
        return hidden.add_(self.norm(self.linear(x)))
