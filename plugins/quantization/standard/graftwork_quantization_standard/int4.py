"""Four-bit integers made from plain weights, with no calibration."""

from graftwork.api import QuantizationContext
from graftwork_quantization_standard.base import Format
from graftwork_quantization_standard.schemes import Scheme


class Int4(Format):
    def __init__(self, context: QuantizationContext) -> None:
        super().__init__(context)
        self.schemes.append(Scheme("int", 4, width=128, symmetric=False))
