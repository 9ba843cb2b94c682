"""Gathers the stored tensors of one matrix into a recipe."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from graftwork.api import (
    ConfigurationError,
    Matrix,
    Packed,
    Packing,
    QuantizationContext,
    Recipe,
    StoredTensor,
)
from graftwork_quantization_standard.bits import pair_up
from graftwork_quantization_standard.schemes import Scheme

Parts = Mapping[str, Tensor]

FLOATS = ("float32", "float16", "bfloat16")
EXPONENTS = ("uint8", "float8_e8m0fnu")


@dataclass(frozen=True)
class Decoded:
    """A weight is `(value - zero) * scale`."""

    values: Tensor
    """`[..., rows, inputs]` in int8, or the bytes of floats."""
    scales: Tensor
    """In the shape of the scheme's grid, as are the zeros."""
    zeros: Tensor | None = None


class Reading:
    """Parts are named as within a linear layer: `weight`, `weight_scale`, `qzeros` and so on."""

    def __init__(self, context: QuantizationContext, matrix: Matrix) -> None:
        self.matrix = matrix
        self._context = context
        self._taken: dict[str, tuple[Sequence[int], Collection[str]]] = {}
        self._fitting: Sequence[Scheme] = ()
        self._groups = ""

    def name(self, part: str) -> str:
        # A stack of experts has no `.weight`, and its other tensors just extend its name.
        if part.startswith("weight"):
            return self.matrix.name + part.removeprefix("weight")
        return f"{self.matrix.name.removesuffix('.weight')}.{part}"

    def has(self, *parts: str) -> bool:
        """Whether any of them is stored."""
        return any(self.name(part) in self._context.stored for part in parts)

    def stored(self, part: str) -> StoredTensor:
        if not self.has(part):
            raise ConfigurationError(
                f"{self.name(part)} is missing, although its layer is quantized. "
                "Check that the download is whole."
            )
        return self._context.stored[self.name(part)]

    def take(self, part: str, shape: Sequence[int], *dtypes: str) -> None:
        """Have this tensor passed to `decode`."""
        self._check_dtype(part, self.stored(part).dtype, dtypes)
        self._taken[part] = shape, dtypes

    def choose(
        self, schemes: Sequence[Scheme], shapes: Callable[[Scheme], dict[str, Sequence[int]]]
    ) -> Scheme:
        """The scheme that the stored shapes show, so that nobody's patterns need matching.

        If none fits, the first is returned, and loading names the misshapen tensor.
        """
        *_, rows, inputs = self.matrix.shape
        if not schemes:
            raise ConfigurationError(
                f"{self.matrix.name} is stored in a way that quantization_config doesn't describe. "
                "Check that both come from the same model, and that it was saved compressed."
            )
        fitting = [
            scheme
            for scheme in schemes
            if all(self.stored(p).shape == tuple(shape) for p, shape in shapes(scheme).items())
        ] or [schemes[0]]
        if len({(s.bits, min(s.height, rows), min(s.width, inputs)) for s in fitting}) > 1:
            raise ConfigurationError(
                f"{self.matrix.name} fits several of the group sizes in quantization_config. "
                "Quantize the model with groups that divide its layers."
            )
        self._fitting = fitting
        return replace(
            fitting[0],
            symmetric=all(scheme.symmetric for scheme in fitting),
            reordered=any(scheme.reordered for scheme in fitting),
            rounds_inputs=all(scheme.rounds_inputs for scheme in fitting),
        )

    def settle(self, scheme: Scheme, zeros: str, groups: str) -> Scheme:
        """Narrow the chosen scheme by whether these parts are stored, and take the `groups`."""
        if not any(other.symmetric for other in self._fitting):
            self.stored(zeros)
        if self.has(groups) or all(other.reordered for other in self._fitting):
            self.take(groups, self.matrix.shape[-1:], "int32", "int64")
            self._groups = groups
        return replace(
            scheme,
            symmetric=scheme.symmetric or not self.has(zeros),
            reordered=scheme.reordered and self.has(groups),
        )

    def recipe(self, scheme: Scheme, decode: Callable[[Parts], Decoded]) -> Recipe:
        context, taken = self._context, self._taken
        is_float16 = scheme.kind == "int" and "float16" in (self.stored(p).dtype for p in taken)
        packing = scheme.packing(self.matrix, context.dtype, is_float16)

        def convert(*tensors: Tensor) -> Packed:
            # Those of a weight update need not be like the checkpoint's.
            for (part, (_, dtypes)), tensor in zip(taken.items(), tensors, strict=True):
                self._check_dtype(part, str(tensor.dtype).removeprefix("torch."), dtypes)
            parts = {p: t.to(context.device) for p, t in zip(taken, tensors, strict=True)}
            return self._pack(decode(parts), parts.get(self._groups), scheme, packing)

        stored = {self.name(part): shape for part, (shape, _) in taken.items()}
        return Recipe(stored=stored, convert=convert, packing=packing)

    def _check_dtype(self, part: str, dtype: str, allowed: Collection[str]) -> None:
        if dtype not in allowed:
            raise ConfigurationError(
                f"{self.name(part)} is {dtype}, but its quantization needs {' or '.join(allowed)}."
            )

    def _pack(
        self, decoded: Decoded, groups: Tensor | None, scheme: Scheme, packing: Packing
    ) -> Packed:
        *_, rows, inputs = self.matrix.shape
        codes, device = decoded.values.view(torch.uint8), decoded.values.device
        columns = torch.arange(inputs, device=device) // scheme.width
        order = self._order(groups, columns, packing)
        if order is not None:
            codes = codes.index_select(-1, order)
        if packing.codes == "int4":
            codes = pair_up(codes + 8)

        def spread(grid: Tensor) -> Tensor:
            held = grid.to(packing.scale_dtype).index_select(-1, columns[:: packing.group])
            return held.index_select(-2, torch.arange(rows, device=device) // scheme.height)

        scales, zeros, offsets = decoded.scales.float(), decoded.zeros, None
        if zeros is not None and packing.offsets:
            offsets = spread(-zeros.float() * scales)
        elif zeros is not None and zeros.float().any():
            raise ConfigurationError(
                f"The zero points of {self.matrix.name} are off centre, although "
                "quantization_config calls it symmetric. Correct that, or its checkpoint_format."
            )
        return Packed(packing, codes.contiguous(), spread(scales), offsets, order)

    def _order(self, groups: Tensor | None, columns: Tensor, packing: Packing) -> Tensor | None:
        """What brings the inputs of each group together."""
        if groups is None:
            return None
        order = groups.argsort(stable=True).int() if packing.reordered else None
        if not torch.equal((groups if order is None else groups[order]).long(), columns):
            raise ConfigurationError(
                f"The g_idx of {self.matrix.name} doesn't fit quantization_config. "
                "Check its group_size, and its desc_act or actorder."
            )
        return order
