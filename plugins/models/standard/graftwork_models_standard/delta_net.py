"""Gated DeltaNet: the recurrent layer of Qwen3-Next and Qwen3.5."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from graftwork.api import Batch, Conversion, ModelContext, RecurrentSpec, Sequences
from graftwork.layers import Linear, ResidualProjection, RMSNorm, Share, parameter, split


@dataclass(frozen=True, kw_only=True)
class DeltaShape:
    hidden: int
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    taps: int

    @property
    def values(self) -> int:
        return self.heads * self.value_dim

    @property
    def qkv(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.values


class DeltaNet:
    """As Qwen3.5 stores it: `z` gates the output, `b` the writes and `a` the decay."""

    def __init__(
        self, context: ModelContext, prefix: str, shape: DeltaShape, norm: RMSNorm
    ) -> None:
        self._kernels = context.kernels
        # A rank holds some key heads, each with its value heads.
        self._key_heads = keys = split(context, shape.key_heads, "linear_num_key_heads")
        self._heads = heads = keys * (shape.heads // shape.key_heads)
        self._values = values = heads * shape.value_dim
        self._qkv = keys * shape.key_dim + keys * shape.key_dim + values
        self.shape = shape = replace(shape, key_heads=keys.size, heads=heads.size)
        self.norm = norm
        self.build_projections(context, f"{prefix}.in_proj")
        self.conv = parameter(context, f"{prefix}.conv1d.weight", self._qkv, 1, shape.taps)[:, 0]
        self.decay = _stacked(context, [f"{prefix}.A_log", f"{prefix}.dt_bias"], heads)
        self.head_norm = RMSNorm(context, f"{prefix}.norm", shape.value_dim, norm.eps)
        output = Linear(context, values, {f"{prefix}.out_proj": shape.hidden})
        self.output = ResidualProjection(context, output)
        state_dtype = getattr(torch, context.options.mamba_ssm_dtype)
        spec = RecurrentSpec(
            states=(
                ((shape.taps - 1, shape.qkv), context.dtype),
                ((shape.heads, shape.key_dim, shape.value_dim), state_dtype),
            ),
            input_widths=(shape.qkv, 2 * shape.heads),
            output_width=shape.values,
        )
        self.layer = len(context.recurrent_layers)
        context.recurrent_layers.append(spec)

    def build_projections(self, context: ModelContext, stem: str) -> None:
        shape = self.shape
        wide = {f"{stem}_qkv": self._qkv, f"{stem}_z": self._values}
        self.qkvz = Linear(context, shape.hidden, wide)
        narrow = {f"{stem}_{name}": self._heads for name in "ba"}
        self.ba = Linear(context, shape.hidden, narrow, plain=True, adaptable=True)

    def project(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.qkvz(x), self.ba(x)

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        assert batch.recur
        qkvz, gates = self.project(self.norm(hidden))
        qkv, z = qkvz.tensor_split([self.shape.qkv], dim=1)
        recalled = batch.recur(self.layer, self._advance, qkv, gates)
        normed = self.head_norm(torch.unflatten(recalled, 1, (self.shape.heads, -1)))
        return self.output.run(normed.flatten(1).mul_(functional.silu(z)), hidden)

    def _advance(
        self, sequences: Sequences, states: Sequence[Tensor], qkv: Tensor, gates: Tensor
    ) -> Tensor:
        last_inputs, memory = states
        qkv = self._kernels.causal_conv(qkv, self.conv, last_inputs, sequences)
        return self._kernels.gated_delta(qkv, gates, self.decay, memory, sequences)


class InterleavedDeltaNet(DeltaNet):
    """As Qwen3-Next stores it: all of one key head's outputs, then those of the next."""

    def build_projections(self, context: ModelContext, stem: str) -> None:
        shape, group = self.shape, self.shape.heads // self.shape.key_heads
        widths = [shape.key_dim] * 2 + [group * shape.value_dim] * 2
        self.qkvz = Linear(context, shape.hidden, {f"{stem}_qkvz": self._key_heads * sum(widths)})
        narrow = {f"{stem}_ba": self._heads * 2}
        self.ba = Linear(context, shape.hidden, narrow, plain=True, adaptable=True)

        def order(widths: list[int]) -> Tensor:
            stored = torch.arange(shape.key_heads * sum(widths), device=context.device)
            parts = stored.view(shape.key_heads, -1).split_with_sizes(widths, dim=1)
            return torch.cat([part.flatten() for part in parts])

        self._qkvz_order = order(widths)
        self._ba_order = order([group] * 2)

    def project(self, x: Tensor) -> tuple[Tensor, Tensor]:
        qkvz, ba = super().project(x)
        return qkvz.index_select(1, self._qkvz_order), ba.index_select(1, self._ba_order)


def _stacked(context: ModelContext, names: Sequence[str], share: Share) -> Tensor:
    """Vectors of float32, one above another."""
    stack = torch.empty(len(names), share.size, dtype=torch.float32, device=context.device)
    for name, place in zip(names, stack, strict=True):
        context.weights[name] = place
        context.conversions[name] = Conversion([share.whole], [name], lambda w: [share.take(w, 0)])
    return stack
