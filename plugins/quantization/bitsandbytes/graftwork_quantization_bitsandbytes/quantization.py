"""Finds how each matrix is stored. The bitsandbytes library itself is never needed."""

import math
from functools import partial

import torch
from torch import Tensor

from graftwork.api import ConfigurationError, Matrix, Packed, Packing, Quantization, Recipe
from graftwork_quantization_bitsandbytes.four_bits import TABLES, USUAL_BLOCK, FourBits

_BLOCKS = (USUAL_BLOCK, 32, 128, 256, 512, 1024, 2048, 4096)
_STATE = "quant_state.bitsandbytes__"


class BitsAndBytes(Quantization):
    def recipe(self, matrix: Matrix) -> Recipe | None:
        name, stored = matrix.name, self.context.stored
        if not stored:
            return self._on_load(matrix)
        if kind := next((kind for kind in TABLES if f"{name}.{_STATE}{kind}" in stored), None):
            return self._four_bits(matrix, kind)
        dtype = stored[name].dtype if name in stored else None
        if dtype == "uint8":  # Its state is missing, which core then reports.
            kind = "nf4" if self.context.settings.get("bnb_4bit_quant_type") == "nf4" else "fp4"
            return self._four_bits(matrix, kind)
        return self._eight_bits(matrix) if dtype == "int8" else None

    @property
    def _scale_dtype(self) -> torch.dtype:
        return torch.float32 if self.context.dtype == torch.float32 else torch.float16

    def _on_load(self, matrix: Matrix) -> Recipe | None:
        if matrix.role != "projection" or matrix.shape[-1] % 32:
            return None
        layout = FourBits(matrix, "nf4", USUAL_BLOCK, self._scale_dtype)
        stored = {matrix.name: matrix.plain_shape}
        return Recipe(stored=stored, convert=layout.pack, packing=layout.packing)

    def _four_bits(self, matrix: Matrix, kind: str) -> Recipe:
        name, stored, count = matrix.name, self.context.stored, math.prod(matrix.shape)

        def shape_of(part: str) -> tuple[int, ...]:
            return tensor.shape if (tensor := stored.get(f"{name}.{part}")) else (0,)

        # The block size is in the state's bytes, which come later, but the scales' count tells it.
        fitting = (size for size in _BLOCKS if (math.ceil(count / size),) == shape_of("absmax"))
        layout = FourBits(matrix, kind, next(fitting, USUAL_BLOCK), self._scale_dtype)
        storage = getattr(torch, stored[name].dtype) if name in stored else torch.uint8
        parts = {
            _STATE + kind: shape_of(_STATE + kind),
            "quant_map": (16,),
            "absmax": (math.ceil(count / layout.block),),
        }
        if (absmax := stored.get(f"{name}.absmax")) and absmax.dtype == "uint8":
            parts |= {"nested_quant_map": (256,), "nested_absmax": shape_of("nested_absmax")}
        return Recipe(
            stored={name: (math.ceil(count / 2) // storage.itemsize, 1)}
            | {f"{name}.{part}": shape for part, shape in parts.items()},
            convert=layout.read,
            packing=None if matrix.shape[-1] % 2 else layout.packing,
            any_length=[f"{name}.{_STATE}{kind}"],
        )

    def _eight_bits(self, matrix: Matrix) -> Recipe:
        prefix = matrix.name.removesuffix(".weight")
        shapes = {matrix.name: matrix.shape, f"{prefix}.SCB": matrix.shape[:-1]}
        if f"{prefix}.weight_format" in self.context.stored:
            shapes[f"{prefix}.weight_format"] = ()
        # Inputs are not rounded: LLM.int8 keeps their outliers exact.
        packing = Packing(codes="int8", group=matrix.shape[-1], scale_dtype=torch.float32)
        convert = partial(_read_eight_bits, matrix.name, packing)
        return Recipe(stored=shapes, convert=convert, packing=packing)


def _read_eight_bits(
    name: str, packing: Packing, codes: Tensor, absmax: Tensor, layout: Tensor | None = None
) -> Packed:
    if layout is not None and layout.item() != 0:
        raise ConfigurationError(
            f"{name} is stored in the tiles of one kind of GPU, as its weight_format says. "
            "Save the model again with a recent bitsandbytes."
        )
    return Packed(packing, codes.view(torch.uint8), absmax.float()[..., None] / 127)
