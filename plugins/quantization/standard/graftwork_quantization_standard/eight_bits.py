"""FP8 and INT8: a byte for each value, and a scale for the matrix, each row or each block."""

from dataclasses import replace
from typing import Literal

import msgspec

from graftwork.api import ConfigurationError, QuantizationContext, Recipe
from graftwork_quantization_standard import layouts
from graftwork_quantization_standard.base import Format, parse
from graftwork_quantization_standard.compressed import CompressedTensors
from graftwork_quantization_standard.reading import Reading
from graftwork_quantization_standard.schemes import WHOLE, Scheme, Size


class _Settings(msgspec.Struct):
    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"
    weight_block_size: tuple[Size, Size] = (1, WHOLE)


class EightBits(Format):
    def __init__(self, context: QuantizationContext, kind: Literal["int", "float"]) -> None:
        super().__init__(context)
        height, width = parse(context.settings, _Settings).weight_block_size
        usual = Scheme(kind, 8, width, height, rounds_inputs=True)
        self.schemes += [usual, *(replace(usual, width=WHOLE, height=h) for h in (1, WHOLE))]

    def read(self, reading: Reading) -> Recipe | None:
        if not layouts.has_bytes(reading):
            return None
        # Despite its name, the scale of a block multiplies too.
        in_blocks = self.schemes[0].width != WHOLE and not reading.has("weight_scale")
        is_inverse = in_blocks or reading.has("weight_scale_inv")
        scale = "weight_scale_inv" if is_inverse else "weight_scale"
        return layouts.read_bytes(reading, self.schemes, scale)


def build_fp8(context: QuantizationContext) -> Format:
    return _build(context, "float")


def build_int8(context: QuantizationContext) -> Format:
    return _build(context, "int")


def _build(context: QuantizationContext, kind: Literal["int", "float"]) -> Format:
    """SGLang's users give these names for LLM Compressor's 8-bit checkpoints too."""
    if not str(context.settings.get("quant_method")).lower().startswith("compressed"):
        return EightBits(context, kind)
    compressed = CompressedTensors(context)
    if any((scheme.kind, scheme.bits) != (kind, 8) for scheme in compressed.schemes):
        raise ConfigurationError(
            f"The checkpoint is already quantized, and not to 8-bit {kind}s. "
            "Leave quantization unset."
        )
    return compressed
