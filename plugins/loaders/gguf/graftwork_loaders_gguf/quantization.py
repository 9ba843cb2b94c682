"""Repacks a file's blocks into the layouts that kernels take, with every code kept."""

from functools import partial

import torch
from torch import Tensor

from graftwork.api import (
    ConfigurationError,
    Matrix,
    Packed,
    Packing,
    Quantization,
    QuantizationContext,
    Recipe,
)
from graftwork_loaders_gguf.blocks import LAYOUTS
from graftwork_loaders_gguf.reader import TYPES, TensorType

_TYPES = {kind.name: kind for kind in TYPES.values() if kind.name in LAYOUTS}
_WEIGHTS_AT_ONCE = 2**20


class GGUFQuantization(Quantization):
    def __init__(self, context: QuantizationContext) -> None:
        super().__init__(context)
        if not context.settings:
            raise ConfigurationError(
                "quantization=gguf only reads quantized GGUF files, and these weights are plain. "
                "Leave quantization unset, or pack them with llama-quantize."
            )

    def recipe(self, matrix: Matrix) -> Recipe | None:
        stored = self.context.stored.get(matrix.name)
        if not stored or not (kind := _TYPES.get(stored.dtype)):
            return None
        shape = (*stored.shape[:-1], stored.shape[-1] // kind.block_bytes * kind.block_weights)
        if shape != matrix.shape:
            raise ConfigurationError(
                f"{matrix.name} in the GGUF file has the shape {shape}, but the file's settings "
                f"imply {matrix.shape}. Convert the model again."
            )
        layout = LAYOUTS[kind.name]
        packing = Packing(
            codes=layout.codes,
            group=layout.group,
            scale_dtype=torch.float32 if self.context.dtype == torch.float32 else torch.float16,
            offsets=layout.offsets,
            table=layout.table,
        )
        convert = partial(_repack, kind, packing)
        return Recipe(stored={matrix.name: stored.shape}, convert=convert, packing=packing)


def _repack(kind: TensorType, packing: Packing, stored: Tensor) -> Packed:
    blocks = stored.reshape(-1, kind.block_bytes)
    codes = blocks.new_empty(len(blocks), kind.block_weights * packing.bits // 8)
    groups = kind.block_weights // packing.group
    scales = blocks.new_empty(len(blocks), groups, dtype=packing.scale_dtype)
    offsets = torch.empty_like(scales) if packing.offsets else None
    step = _WEIGHTS_AT_ONCE // kind.block_weights
    for start in range(0, len(blocks), step):
        part = slice(start, start + step)
        wide, scales[part], *rest = LAYOUTS[kind.name].take_apart(blocks[part])
        wide = wide.view(torch.uint8)
        codes[part] = wide if packing.bits == 8 else wide[:, 0::2] | wide[:, 1::2] << 4
        if offsets is not None:
            offsets[part] = rest[0]
    packed = Packed(packing, codes, scales, offsets)
    return packed.map_rows(lambda tensor: tensor.view(*stored.shape[:-1], -1))
