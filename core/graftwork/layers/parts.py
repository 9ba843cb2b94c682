"""Single layers, each one op on its own weights."""

from collections.abc import Mapping

import torch
from torch import Tensor

from graftwork.api import ModelContext


def _allocate(context: ModelContext, rows: Mapping[str, int], *row_shape: int) -> Tensor:
    """One tensor that stacks the named checkpoint tensors along the first dimension."""
    whole = torch.empty(sum(rows.values()), *row_shape, dtype=context.dtype, device=context.device)
    context.weights.update(zip(rows, whole.split_with_sizes(list(rows.values())), strict=True))
    return whole


class Linear:
    """One or more projections of the same input, stacked. `outputs` maps prefixes to sizes."""

    def __init__(
        self, context: ModelContext, inputs: int, outputs: Mapping[str, int], *, bias: bool = False
    ) -> None:
        self._kernels = context.kernels
        self.weight = _allocate(context, {f"{p}.weight": n for p, n in outputs.items()}, inputs)
        self.bias = (
            _allocate(context, {f"{p}.bias": n for p, n in outputs.items()}) if bias else None
        )

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.linear(x, self.weight, self.bias)


class RMSNorm:
    def __init__(self, context: ModelContext, prefix: str, size: int, eps: float) -> None:
        self._kernels = context.kernels
        self.weight = _allocate(context, {f"{prefix}.weight": size})
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.rms_norm(x, self.weight, self.eps)


class Embedding:
    def __init__(self, context: ModelContext, prefix: str, size: int) -> None:
        self.weight = _allocate(context, {f"{prefix}.weight": context.config.vocab_size}, size)

    def __call__(self, token_ids: Tensor) -> Tensor:
        return self.weight.index_select(0, token_ids)


class LogitsHead:
    """Hidden states to logits, through its own weights or those of the embedding `tied_to`."""

    def __init__(
        self, context: ModelContext, prefix: str, size: int, *, tied_to: Embedding | None = None
    ) -> None:
        self._kernels = context.kernels
        self.weight = (tied_to or Embedding(context, prefix, size)).weight

    def __call__(self, hidden: Tensor, out: Tensor) -> None:
        self._kernels.logits(hidden, self.weight, out)


class Rotary:
    """Rotary embedding from float32 `frequencies`, one for each rotated pair.

    `scale` multiplies the cosines and sines. Share one instance between layers.
    """

    def __init__(self, context: ModelContext, frequencies: Tensor, scale: float = 1.0) -> None:
        self._kernels = context.kernels
        positions = torch.arange(context.context_length, dtype=torch.float32, device=context.device)
        angles = torch.outer(positions, frequencies.to(context.device))
        self.table = torch.cat([angles.cos(), angles.sin()], dim=-1) * scale

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        return self._kernels.rotate(x, positions, self.table)
