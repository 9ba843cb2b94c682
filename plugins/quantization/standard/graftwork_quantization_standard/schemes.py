"""A format's description of its numbers, and the packing in which they are held."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
import torch

from graftwork.api import Matrix, Packing

Size = Annotated[int, msgspec.Meta(gt=0)]

WHOLE = 1 << 40
"""A height or width that spans any matrix."""


@dataclass(frozen=True)
class Scheme:
    """A block of `height` rows and `width` inputs shares a scale. Edges may be ragged."""

    kind: Literal["int", "float"]
    bits: int
    width: int = WHOLE
    height: int = 1
    symmetric: bool = True
    reordered: bool = False
    rounds_inputs: bool = False

    def grid(self, matrix: Matrix) -> tuple[int, ...]:
        """The shape of the scales."""
        *stack, rows, inputs = matrix.shape
        return *stack, math.ceil(rows / self.height), math.ceil(inputs / self.width)

    def packing(self, matrix: Matrix, model: torch.dtype, scales_fit_float16: bool) -> Packing:
        inputs, is_wide = matrix.shape[-1], self.bits > 4
        codes: Literal["int8", "int4", "e4m3", "e2m1"]
        if self.kind == "int":
            codes = "int8" if is_wide else "int4"
        else:
            codes = "e4m3" if is_wide else "e2m1"
        if model == torch.float32 or (is_wide and self.width == WHOLE):
            scale_dtype = torch.float32
        else:
            scale_dtype = torch.float16 if scales_fit_float16 else torch.bfloat16
        return Packing(
            codes=codes,
            group=inputs if self.width == WHOLE else math.gcd(inputs, self.width),
            scale_dtype=scale_dtype,
            offsets=not self.symmetric,
            reordered=self.reordered and self.width < inputs,
            rounds_inputs=self.rounds_inputs and is_wide and matrix.role == "projection",
        )


MXFP4 = Scheme("float", 4, 32)
NVFP4 = Scheme("float", 4, 16)


def width_of(group_size: int | None) -> int:
    """Formats write -1 or nothing for a whole row."""
    return group_size if group_size and group_size > 0 else WHOLE
