"""AWQ's GEMM layout: four-bit integers, packed along the rows."""

from collections.abc import Sequence
from typing import Literal

import msgspec
from torch import Tensor

from graftwork.api import QuantizationContext, Recipe
from graftwork_quantization_standard.base import Format, parse, refuse
from graftwork_quantization_standard.bits import centre, split_words
from graftwork_quantization_standard.reading import FLOATS, Decoded, Parts, Reading
from graftwork_quantization_standard.schemes import Scheme, width_of


class _Settings(msgspec.Struct):
    bits: Literal[4] = 4
    w_bit: Literal[4] = 4
    group_size: int | None = None
    q_group_size: int = 128
    zero_point: bool = True
    version: str = "gemm"
    format: str = "gemm"
    backend: str = ""


class Awq(Format):
    packs_on_load = False

    def __init__(self, context: QuantizationContext) -> None:
        super().__init__(context)
        settings, way_out = parse(context.settings, _Settings), "Use one in the GEMM layout."
        for key, layout in (("version", settings.version), ("format", settings.format)):
            if layout.lower() != "gemm":
                refuse(key, layout, way_out)
        if settings.backend == "llm-awq":
            refuse("backend", settings.backend, way_out)
        width = width_of(settings.group_size or settings.q_group_size)
        self.schemes.append(Scheme("int", 4, width, symmetric=not settings.zero_point))

    def read(self, reading: Reading) -> Recipe | None:
        return read_awq(reading, self.schemes)


def read_awq(reading: Reading, schemes: Sequence[Scheme]) -> Recipe | None:
    if not reading.has("qweight", "qzeros", "scales"):
        return None
    rows, inputs = reading.matrix.shape[-2:]
    scheme = reading.choose(schemes, lambda s: {"scales": (s.grid(reading.matrix)[-1], rows)})
    groups = scheme.grid(reading.matrix)[-1]
    reading.take("qweight", (inputs, rows // 8), "int32")
    reading.take("scales", (groups, rows), *FLOATS)
    reading.take("qzeros", (groups, rows // 8), "int32")

    def decode(parts: Parts) -> Decoded:
        return Decoded(_split(parts["qweight"]), parts["scales"].T, _split(parts["qzeros"]))

    return reading.recipe(scheme, decode)


def _split(words: Tensor) -> Tensor:
    """A word holds its four even rows, and then its four odd ones."""
    fields = split_words(words, 4, words.shape[1] * 8).reshape(len(words), -1, 2, 4)
    return centre(fields.permute(1, 3, 2, 0).flatten(0, 2), 4)
