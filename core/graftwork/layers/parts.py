"""Single layers, each one op on its own weights."""

from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from graftwork.api import ConfigurationError, Conversion, Delta, Matrix, ModelContext, Packed
from graftwork.layers.matrices import Weight, stack_rows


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


class Linear:
    """One or more projections of the same input, stacked. `outputs` maps prefixes to sizes.

    `transposed` means that the checkpoint stores each weight as `[inputs, outputs]`. `plain` keeps
    the weight out of quantization, for a small layer that decides much or one that is read raw.
    Such a layer takes no adapter, unless it is `adaptable`: always called, on a step's tokens.
    """

    delta: Delta | None = None

    def __init__(
        self,
        context: ModelContext,
        inputs: int,
        outputs: Mapping[str, int],
        *,
        bias: bool = False,
        transposed: bool = False,
        plain: bool = False,
        adaptable: bool = False,
    ) -> None:
        self._kernels = context.kernels
        self.sizes = dict(outputs)
        if adaptable or not plain:
            context.adaptable.append(self)
        self.inputs, self.outputs = inputs, sum(outputs.values())
        role: Literal["plain", "projection"] = "plain" if plain else "projection"
        matrices = [
            Matrix(name=f"{prefix}.weight", shape=(rows, inputs), role=role, transposed=transposed)
            for prefix, rows in outputs.items()
        ]
        self._parts = stack_rows(context, matrices)
        self.bias = None
        if bias:
            self.bias = torch.empty(self.outputs, dtype=context.dtype, device=context.device)
            biases = self.bias.split_with_sizes(list(outputs.values()))
            context.weights.update(zip((f"{p}.bias" for p in outputs), biases, strict=True))

    @property
    def is_simple(self) -> bool:
        """Whether it is just `weight` and `bias`. Kernels are offered no block with any other."""
        first, *others = self._parts
        return not others and (isinstance(first, Tensor) or first.order is None)

    @property
    def weight(self) -> Weight:
        [weight] = self._parts
        return weight

    @property
    def plain_weight(self) -> Tensor:
        if len(self._parts) > 1 or not isinstance(self._parts[0], Tensor):
            raise ConfigurationError(
                "This model reads a packed weight raw. Build it with plain=True."
            )
        return self._parts[0]

    def __call__(self, x: Tensor) -> Tensor:
        result = self.without_delta(x)
        if self.delta:
            self.delta(x, result)
        return result

    def without_delta(self, x: Tensor) -> Tensor:
        if len(self._parts) == 1:
            return self._project(x, self._parts[0], self.bias)
        result = torch.cat([self._project(x, part, None) for part in self._parts], dim=1)
        return result if self.bias is None else result.add_(self.bias)

    def _project(self, x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
        if isinstance(weight, Tensor):
            return self._kernels.linear(x, weight, bias)
        if weight.order is not None:
            x = x.index_select(1, weight.order)
        out = x.new_empty(x.shape[0], weight.shape[0])
        self._kernels.packed_linear(x, weight, bias, out)
        return out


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


def _vocabulary_matrix(context: ModelContext, prefix: str, size: int) -> Weight:
    shape = context.config.vocab_size, size
    matrix = Matrix(name=f"{prefix}.weight", shape=shape, role="vocabulary")
    [weight] = stack_rows(context, [matrix])
    return weight


class Embedding:
    delta: Delta | None = None

    def __init__(self, context: ModelContext, prefix: str, size: int) -> None:
        self.prefix, self._dtype = prefix, context.dtype
        self.weight = _vocabulary_matrix(context, prefix, size)
        context.adaptable.append(self)

    def __call__(self, token_ids: Tensor) -> Tensor:
        result = self._look_up(token_ids)
        if self.delta:
            self.delta(token_ids, result)
        return result

    def _look_up(self, token_ids: Tensor) -> Tensor:
        if isinstance(self.weight, Tensor):
            return self.weight.index_select(0, token_ids)
        rows = self.weight.map_rows(lambda tensor: tensor.index_select(0, token_ids))
        return rows.unpack().to(self._dtype)


class LogitsHead:
    """Hidden states to logits, through its own weights or those of the embedding `tied_to`."""

    delta: Delta | None = None

    def __init__(
        self, context: ModelContext, prefix: str, size: int, *, tied_to: Embedding | None = None
    ) -> None:
        self._kernels = context.kernels
        self.prefix = prefix
        self.weight: Weight
        if context.is_embedding:  # It is never called, and the checkpoint may lack its weights.
            self.weight = torch.empty(0, size, dtype=context.dtype, device=context.device)
        else:
            self.weight = tied_to.weight if tied_to else _vocabulary_matrix(context, prefix, size)
            context.adaptable.append(self)

    def __call__(self, hidden: Tensor, out: Tensor) -> None:
        if isinstance(self.weight, Packed):
            self._kernels.packed_linear(hidden, self.weight, None, out)
        else:
            self._kernels.logits(hidden, self.weight, out)
        if self.delta:
            self.delta(hidden, out)


class Rotary:
    """Rotary embedding from float32 `frequencies`, one for each rotated pair.

    `scale` multiplies the cosines and sines. Share one instance between layers. Kernels read
    `table` at each call, as a model may replace it for a step.
    """

    def __init__(self, context: ModelContext, frequencies: Tensor, scale: float = 1.0) -> None:
        self._kernels = context.kernels
        positions = torch.arange(context.context_length, dtype=torch.float32, device=context.device)
        angles = torch.outer(positions, frequencies.to(context.device))
        self.table = torch.cat([angles.cos(), angles.sin()], dim=-1) * scale

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        return self._kernels.rotate(x, positions, self.table)
