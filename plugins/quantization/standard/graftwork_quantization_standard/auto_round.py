"""AutoRound's own `quant_method`, which borrows the layouts of GPTQ and AWQ."""

import re
from typing import Any

import msgspec

from graftwork.api import QuantizationContext, Recipe
from graftwork_quantization_standard.awq import read_awq
from graftwork_quantization_standard.base import Format, parse, refuse
from graftwork_quantization_standard.gptq import read_gptq
from graftwork_quantization_standard.reading import Reading
from graftwork_quantization_standard.schemes import Scheme, width_of

_WAY_OUT = "Export the model in the llm_compressor format."


class _Numbers(msgspec.Struct):
    bits: int
    group_size: int = 128
    sym: bool = True
    data_type: str = "int"


class _Settings(msgspec.Struct):
    packing_format: str | None = None
    backend: str = "auto"
    """What earlier releases call `packing_format`."""
    extra_config: dict[str, dict[str, Any]] = {}


class AutoRound(Format):
    packs_on_load = False

    def __init__(self, context: QuantizationContext) -> None:
        super().__init__(context)
        values, settings = context.settings, parse(context.settings, _Settings)
        if values.get("rotation_config"):
            refuse("rotation_config", values["rotation_config"], "Quantize it without rotations.")
        layout = settings.packing_format or settings.backend
        self._layout = "auto_gptq" if layout == "auto" else layout
        if not re.search("gptq|awq|exllama|^auto_round$", self._layout):
            refuse("packing_format", layout, _WAY_OUT)
        for overrides in ({}, *settings.extra_config.values()):
            own = parse(values, _Numbers, overrides)
            if own.bits > 8:  # A layer that stays plain.
                continue
            if not own.data_type.startswith("int"):
                refuse("data_type", own.data_type, _WAY_OUT)
            if own.bits < 2 or ("awq" in layout and own.bits != 4):
                refuse("bits", own.bits, _WAY_OUT)
            self.schemes.append(Scheme("int", own.bits, width_of(own.group_size), 1, own.sym))

    def read(self, reading: Reading) -> Recipe | None:
        if "awq" in self._layout:
            return read_awq(reading, self.schemes)
        is_first_version = "gptq" in self._layout and "gptqmodel" not in self._layout
        return read_gptq(reading, self.schemes, zeros_less_one=is_first_version)
