"""Single layers, each one op on its own weights."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from graftwork.api import ModelContext
from graftwork.api.models import Conversion


def parameter(
    context: ModelContext,
    name: str,
    *shape: int,
    dtype: torch.dtype | None = None,
    transposed: bool = False,
) -> Tensor:
    """A weight of its own. `transposed` means that its last two dimensions are stored swapped."""
    weight = torch.empty(shape, dtype=dtype or context.dtype, device=context.device)
    context.weights[name] = weight.mT if transposed else weight
    return weight


def _allocate(context: ModelContext, rows: Mapping[str, int], *row_shape: int) -> Tensor:
    """One tensor that stacks the named checkpoint tensors along the first dimension."""
    whole = torch.empty(sum(rows.values()), *row_shape, dtype=context.dtype, device=context.device)
    context.weights.update(zip(rows, whole.split_with_sizes(list(rows.values())), strict=True))
    return whole


class Linear:
    """One or more projections of the same input, stacked. `outputs` maps prefixes to sizes.

    `transposed` means that the checkpoint stores each weight as `[inputs, outputs]`.
    """

    def __init__(
        self,
        context: ModelContext,
        inputs: int,
        outputs: Mapping[str, int],
        *,
        bias: bool = False,
        transposed: bool = False,
    ) -> None:
        self._kernels = context.kernels
        self.weight = _allocate(context, {f"{p}.weight": n for p, n in outputs.items()}, inputs)
        if transposed:
            context.weights.update(
                {f"{p}.weight": context.weights[f"{p}.weight"].T for p in outputs}
            )
        self.bias = (
            _allocate(context, {f"{p}.bias": n for p, n in outputs.items()}) if bias else None
        )

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.linear(x, self.weight, self.bias)


class RMSNorm:
    """`offset` is added to the stored weight as it is loaded."""

    def __init__(
        self, context: ModelContext, prefix: str, size: int, eps: float, *, offset: float = 0.0
    ) -> None:
        self._kernels = context.kernels
        name = f"{prefix}.weight"
        self.weight = parameter(context, name, size)
        self.eps = eps
        if offset:
            context.conversions[name] = Conversion([size], [name], lambda w: [w.float() + offset])

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.rms_norm(x, self.weight, self.eps)


class LayerNorm:
    """PyTorch computes it on every platform, so it makes no promise to be deterministic."""

    def __init__(self, context: ModelContext, prefix: str, size: int, eps: float) -> None:
        self.weight = parameter(context, f"{prefix}.weight", size)
        self.bias = parameter(context, f"{prefix}.bias", size)
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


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
        if context.is_embedding:  # It is never called, and the checkpoint may lack its weights.
            self.weight = torch.empty(0, size, dtype=context.dtype, device=context.device)
        else:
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
