"""What the formats share."""

from abc import abstractmethod

from torch import Tensor

from graftwork.api import Matrix, Packed, Packing, Quantization, Recipe
from graftwork_quantization_standard import rounding


class Format(Quantization):
    @abstractmethod
    def packing(self, inputs: int) -> Packing:
        """How this format packs a plain matrix with so many inputs, a multiple of 32."""

    def recipe(self, matrix: Matrix) -> Recipe | None:
        *stack, rows, inputs = matrix.shape
        if matrix.role != "projection" or inputs % 32:
            return None
        packing = self.packing(inputs)

        def convert(weight: Tensor) -> Packed:
            weight = weight.mT if matrix.transposed else weight
            return rounding.pack(weight, packing, self.context.device, rounding.to_nearest)

        shape = (*stack, inputs, rows) if matrix.transposed else matrix.shape
        return Recipe(stored={matrix.name: shape}, convert=convert, packing=packing)
