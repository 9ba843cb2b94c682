"""The few layouts in which quantized weights are held, whatever format they came in."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_VALUES = {"int4": tuple(map(float, range(-8, 8))), "e2m1": (*_E2M1, *(-v for v in _E2M1))}


@dataclass(frozen=True, kw_only=True)
class Packing:
    """A weight is `value(code) * scale + offset`.

    `int8` and `e4m3` codes are those types' bytes. The others have four bits: an `int4` code is its
    value plus 8, `e2m1` is the float of that name, and a `table` code indexes `table`.
    """

    codes: Literal["int8", "e4m3", "int4", "e2m1", "table"]
    group: int
    """So many neighbouring inputs share a scale and an offset. It divides the inputs evenly."""
    scale_dtype: torch.dtype
    """That of the scales and offsets: float32, float16 or bfloat16."""
    offsets: bool = False
    table: tuple[float, ...] = ()
    reordered: bool = False
    """The columns are not in the inputs' order, and `Packed.order` says how."""
    rounds_inputs: bool = False
    """For speed, a kernel may scale each token's inputs and round them to the codes' 8-bit type."""

    @property
    def bits(self) -> int:
        return 8 if self.codes in ("int8", "e4m3") else 4

    @property
    def values(self) -> tuple[float, ...]:
        """What each four-bit code stands for."""
        return _VALUES.get(self.codes, self.table)


@dataclass(frozen=True, eq=False)
class Packed:
    """A quantized `[..., rows, inputs]` weight.

    Those that reach a kernel are contiguous, with a multiple of 32 inputs and of 16 in a group.
    """

    packing: Packing
    codes: Tensor
    """uint8 `[..., rows, inputs * bits / 8]`. A byte's first four-bit code is its low half."""
    scales: Tensor
    """`[..., rows, inputs / group]`, as are the offsets."""
    offsets: Tensor | None = None
    order: Tensor | None = None
    """int32: the input of each column. Layers reorder their inputs to match, so kernels don't."""
    values: Tensor | None = None
    """`packing.values` in float32 on the device. Layers supply it."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.codes.shape[-1] * 8 // self.packing.bits)

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> Packed:
        """Apply a change that leaves the last dimension alone to the codes, scales and offsets."""
        offsets = None if self.offsets is None else change(self.offsets)
        return replace(self, codes=change(self.codes), scales=change(self.scales), offsets=offsets)

    def __getitem__(self, index: Any) -> Packed:
        return self.map_rows(lambda tensor: tensor[index])

    def unpack(self) -> Tensor:
        """The weight in float32, with its columns as they are held."""
        import torch

        codes, packing = self.codes, self.packing
        if packing.bits == 8:
            weight = codes.view(torch.int8 if packing.codes == "int8" else torch.float8_e4m3fn)
        else:
            weight = torch.stack([codes & 15, codes >> 4], dim=-1)
            if packing.codes == "int4":
                weight = weight.view(torch.int8) - 8
            else:
                values = self.values
                if values is None:
                    values = codes.new_tensor(packing.values, dtype=torch.float32)
                weight = values.index_select(0, weight.flatten().int())
        groups = weight.float().view(*self.scales.shape, -1).mul_(self.scales[..., None])
        if self.offsets is not None:
            groups += self.offsets[..., None]
        return groups.flatten(-2)
