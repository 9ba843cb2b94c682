"""MXFP4 as gpt-oss stores it: stacked experts, with a power of two for each 32 inputs."""

from graftwork.api import Matrix, QuantizationContext, Recipe
from graftwork_quantization_standard.base import Format
from graftwork_quantization_standard.bits import read_scales
from graftwork_quantization_standard.reading import EXPONENTS, Decoded, Parts, Reading
from graftwork_quantization_standard.schemes import MXFP4


class Mxfp4(Format):
    def __init__(self, context: QuantizationContext) -> None:
        super().__init__(context)
        self.schemes.append(MXFP4)

    def recipe(self, matrix: Matrix) -> Recipe | None:
        # So that a dummy is packed like the checkpoint that it stands for.
        is_dummy = self.context.settings and not self.context.stored
        return None if is_dummy and ".experts." not in matrix.name else super().recipe(matrix)

    def read(self, reading: Reading) -> Recipe | None:
        if not reading.has("weight_blocks", "weight_scales"):
            return None
        grid = MXFP4.grid(reading.matrix)
        reading.take("weight_blocks", (*grid, MXFP4.width // 2), "uint8")
        reading.take("weight_scales", grid, *EXPONENTS)
        return reading.recipe(MXFP4, _decode)


def _decode(parts: Parts) -> Decoded:
    return Decoded(parts["weight_blocks"].flatten(-2), read_scales(parts["weight_scales"]))
