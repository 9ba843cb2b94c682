"""Single layers, each one op on its own weights."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from graftwork.api import ConfigurationError, Conversion, Delta, Matrix, ModelContext, Packed, Ranks
from graftwork.layers.cuts import Cut
from graftwork.layers.matrices import Weight, stack_rows
from graftwork.layers.shares import Share, split, splits


def parameter(
    context: ModelContext,
    name: str,
    *shape: int | Share,
    dtype: torch.dtype | None = None,
    transposed: bool = False,
) -> Tensor:
    """A weight of its own. `transposed` means that its last two dimensions are stored swapped."""
    shares = [Share.of(size) for size in shape]
    sizes = [share.size for share in shares]
    weight = torch.empty(sizes, dtype=dtype or context.dtype, device=context.device)
    if transposed:
        shares[-2:] = shares[-1], shares[-2]
    _declare(context, name, weight.mT if transposed else weight, shares)
    return weight


def _declare(context: ModelContext, name: str, place: Tensor, shares: Sequence[Share]) -> None:
    def take(stored: Tensor) -> list[Tensor]:
        for dim, share in enumerate(shares):
            stored = share.take(stored, dim)
        return [stored]

    context.weights[name] = place
    if not all(share.is_whole for share in shares):
        context.conversions[name] = Conversion([share.whole for share in shares], [name], take)


class Linear:
    """One or more projections of the same input, stacked. `outputs` maps prefixes to sizes.

    `transposed` means that the checkpoint stores each weight as `[inputs, outputs]`. `plain` keeps
    the weight out of quantization, for a small layer that decides much or one that is read raw.
    Such a layer takes no adapter, unless it is `adaptable`: always called, on a step's tokens.

    Given a `Share` of the outputs it computes just those. Given one of the inputs it takes just
    those, and sums its result over the ranks. `inputs`, `outputs` and `sizes` are this rank's.
    """

    delta: Delta | None = None

    def __init__(
        self,
        context: ModelContext,
        inputs: int | Share,
        outputs: Mapping[str, int | Share],
        *,
        bias: bool = False,
        transposed: bool = False,
        plain: bool = False,
        adaptable: bool = False,
    ) -> None:
        self._kernels = context.kernels
        self.input_share = columns = Share.of(inputs)
        self.output_shares = shares = {prefix: Share.of(rows) for prefix, rows in outputs.items()}
        self.sizes = {prefix: rows.size for prefix, rows in shares.items()}
        self._summed_over = None if columns.is_whole else context.ranks
        if adaptable or not plain:
            context.adaptable.append(self)
        self.inputs, self.outputs = columns.size, sum(self.sizes.values())
        role: Literal["plain", "projection"] = "plain" if plain else "projection"
        matrix = partial(Matrix, role=role, transposed=transposed)
        cuts = [
            Cut(matrix(name=f"{prefix}.weight", shape=(rows.whole, columns.whole)), rows, columns)
            for prefix, rows in shares.items()
        ]
        self._parts = stack_rows(context, cuts)
        self.bias = None
        if bias:
            self.bias = torch.empty(self.outputs, dtype=context.dtype, device=context.device)
            biases = self.bias.split_with_sizes(list(self.sizes.values()))
            for (prefix, rows), place in zip(shares.items(), biases, strict=True):
                _declare(context, f"{prefix}.bias", place, [rows])
            if self._summed_over and self._summed_over.rank:
                self.bias = None  # The first rank adds it.

    @property
    def is_simple(self) -> bool:
        """Internal. Whether it is just `weight` and `bias`, as in any block offered to kernels."""
        first, *others = self._parts
        in_order = isinstance(first, Tensor) or first.order is None
        return in_order and not others and not self._summed_over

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
        if self._summed_over:
            self._summed_over.all_reduce(result)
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
            x = self._all_inputs(x).index_select(1, weight.order)
        out = x.new_empty(x.shape[0], weight.shape[0])
        self._kernels.packed_linear(x, weight, bias, out)
        return out

    def _all_inputs(self, x: Tensor) -> Tensor:
        if not self._summed_over:
            return x
        # A sum, since the shares may differ in size.
        [own], whole = self.input_share.runs, x.new_zeros(len(x), self.input_share.whole)
        whole[:, own.start : own.stop] = x
        self._summed_over.all_reduce(whole)
        return whole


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


class VocabularyLayer:
    """A rank holds its `share` of the rows. The result, which a `delta` sees, is whole."""

    delta: Delta | None = None
    weight: Weight
    _held: Weight
    """More than `weight` on a rank that lends it to a draft head."""

    def __init__(self, context: ModelContext, prefix: str) -> None:
        self.prefix, self._ranks = prefix, context.ranks
        self.share = split(context, context.config.vocab_size, "vocab_size")

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Internal. With `lends_vocabulary`: meanwhile it works without the other ranks."""
        usual = self.weight, self._ranks
        self.weight, self._ranks = self._held, None
        try:
            yield
        finally:
            self.weight, self._ranks = usual

    def _allocate(self, context: ModelContext, size: int) -> None:
        shape, [own] = (self.share.whole, size), self.share.runs
        matrix = Matrix(name=f"{self.prefix}.weight", shape=shape, role="vocabulary")
        rows = Share.of(self.share.whole) if context.lends_vocabulary else self.share
        [self._held] = stack_rows(context, [Cut(matrix, rows, Share.of(size))])
        self.weight = self._held if rows == self.share else self._held[own.start : own.stop]


class Embedding(VocabularyLayer):
    def __init__(self, context: ModelContext, prefix: str, size: int) -> None:
        super().__init__(context, prefix)
        self._dtype = context.dtype
        self._allocate(context, size)
        context.adaptable.append(self)

    def __call__(self, token_ids: Tensor) -> Tensor:
        ranks = self._ranks
        result = self._look_up_on(ranks, token_ids) if ranks else self._look_up(token_ids)
        if self.delta:
            self.delta(token_ids, result)
        return result

    def _look_up_on(self, ranks: Ranks, token_ids: Tensor) -> Tensor:
        [own] = self.share.runs
        indices = token_ids - own.start
        held = indices.clamp(0, len(own) - 1)
        result = self._look_up(held).masked_fill_((held != indices)[:, None], 0)
        ranks.all_reduce(result)
        return result

    def _look_up(self, token_ids: Tensor) -> Tensor:
        if isinstance(self.weight, Tensor):
            return self.weight.index_select(0, token_ids)
        rows = self.weight.map_rows(lambda tensor: tensor.index_select(0, token_ids))
        return rows.unpack().to(self._dtype)


class LogitsHead(VocabularyLayer):
    """Hidden states to logits, through its own weights or those of the embedding `tied_to`."""

    def __init__(
        self, context: ModelContext, prefix: str, size: int, *, tied_to: Embedding | None = None
    ) -> None:
        super().__init__(context, prefix)
        self._kernels = context.kernels
        self._widths = [s.size for s in splits(context, context.config.vocab_size, "vocab_size")]
        if context.is_embedding:  # It is never called, and the checkpoint may lack its weights.
            self.weight = torch.empty(0, size, dtype=context.dtype, device=context.device)
            return
        if tied_to:
            self.weight, self._held = tied_to.weight, tied_to._held
        else:
            self._allocate(context, size)
        context.adaptable.append(self)

    def __call__(self, hidden: Tensor, out: Tensor) -> None:
        if self._ranks:
            self._project_on(self._ranks, hidden, out)
        else:
            self._project(hidden, out)
        if self.delta:
            self.delta(hidden, out)

    def _project_on(self, ranks: Ranks, hidden: Tensor, out: Tensor) -> None:
        rows = len(hidden)
        padded = out.new_empty(rows * max(self._widths))
        self._project(hidden, padded[: rows * self.share.size].view(rows, -1))
        places = out.split_with_sizes(self._widths, dim=1)
        for place, part in zip(places, ranks.all_gather(padded), strict=True):
            place.copy_(part[: place.numel()].view(place.shape))

    def _project(self, hidden: Tensor, out: Tensor) -> None:
        if isinstance(self.weight, Packed):
            self._kernels.packed_linear(hidden, self.weight, None, out)
        else:
            self._kernels.logits(hidden, self.weight, out)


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
