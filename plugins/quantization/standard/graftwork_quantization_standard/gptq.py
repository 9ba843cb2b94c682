"""GPTQ: integers packed along the inputs, with zero points packed along the rows."""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from torch import Tensor

from graftwork.api import QuantizationContext, Recipe
from graftwork_quantization_standard.base import Format, parse, refuse
from graftwork_quantization_standard.bits import centre, split_words, words_for
from graftwork_quantization_standard.reading import FLOATS, Decoded, Parts, Reading
from graftwork_quantization_standard.schemes import Scheme, width_of

Bits = Annotated[int, msgspec.Meta(ge=2, le=8)]

_NOT_APPLIED = {
    "adapter": "Use a checkpoint without an adapter.",
    "rotation": "Use a checkpoint that was quantized without rotations.",
    "is_marlin_format": "Use the checkpoint in GPTQ's own layout.",
}


class _Numbers(msgspec.Struct):
    bits: Bits
    group_size: int = -1
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = False


class _Settings(msgspec.Struct):
    checkpoint_format: str | None = None
    format: str = "gptq"
    dynamic: dict[str, dict[str, Any] | None] = {}


class Gptq(Format):
    packs_on_load = False

    def __init__(self, context: QuantizationContext) -> None:
        super().__init__(context)
        values, settings = context.settings, parse(context.settings, _Settings)
        for key, way_out in _NOT_APPLIED.items():
            if values.get(key):
                refuse(key, values[key], way_out)
        self._layout = (settings.checkpoint_format or settings.format).lower()
        if self._layout not in ("gptq", "gptq_v2"):
            refuse("checkpoint_format", self._layout, "Use one in the gptq or gptq_v2 layout.")
        for overrides in ({}, *filter(None, settings.dynamic.values())):
            own = parse(values, _Numbers, overrides)
            reordered = own.desc_act and not own.static_groups
            self.schemes.append(
                Scheme("int", own.bits, width_of(own.group_size), 1, own.sym, reordered)
            )

    def read(self, reading: Reading) -> Recipe | None:
        return read_gptq(reading, self.schemes, zeros_less_one=self._layout == "gptq")


def read_gptq(reading: Reading, schemes: Sequence[Scheme], zeros_less_one: bool) -> Recipe | None:
    if not reading.has("qweight", "qzeros", "scales"):
        return None
    rows, inputs = reading.matrix.shape[-2:]

    def shapes(scheme: Scheme) -> dict[str, Sequence[int]]:
        groups = scheme.grid(reading.matrix)[-1]
        return {"qweight": (words_for(inputs, scheme.bits), rows), "scales": (groups, rows)}

    scheme = reading.choose(schemes, shapes)
    bits, shape = scheme.bits, shapes(scheme)
    reading.take("qweight", shape["qweight"], "int32")
    reading.take("scales", shape["scales"], *FLOATS)
    reading.take("qzeros", (shape["scales"][0], words_for(rows, bits)), "int32")

    def decode(parts: Parts) -> Decoded:
        values = centre(split_words(parts["qweight"].T, bits, inputs), bits)
        zeros = (_split_adding_one if zeros_less_one else split_words)(parts["qzeros"], bits, rows)
        return Decoded(values, parts["scales"].T, centre(zeros, bits).T)

    return reading.recipe(reading.settle(scheme, zeros="qzeros", groups="g_idx"), decode)


def _split_adding_one(words: Tensor, bits: int, count: int) -> Tensor:
    if 32 % bits:
        return split_words(words, bits, count) + 1 & (1 << bits) - 1
    # Packers subtract from the whole word, so a zero point of 0 has borrowed from its neighbour.
    return split_words(words + sum(1 << shift for shift in range(0, 32, bits)), bits, count)
