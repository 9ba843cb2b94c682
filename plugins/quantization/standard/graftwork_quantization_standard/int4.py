"""Four-bit integers made from plain weights, with no calibration."""

import math

from graftwork.api import Packing
from graftwork_quantization_standard.base import Format


class Int4(Format):
    def packing(self, inputs: int) -> Packing:
        group = math.gcd(inputs, 128)
        return Packing(codes="int4", group=group, scale_dtype=self.context.dtype, offsets=True)
