"""FP8 and INT8."""

import torch

from graftwork.api import Packing
from graftwork_quantization_standard.base import Format


class Fp8(Format):
    def packing(self, inputs: int) -> Packing:
        return Packing(codes="e4m3", group=inputs, scale_dtype=torch.float32, rounds_inputs=True)


class Int8(Format):
    def packing(self, inputs: int) -> Packing:
        return Packing(codes="int8", group=inputs, scale_dtype=torch.float32, rounds_inputs=True)
