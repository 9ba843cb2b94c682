"""compressed-tensors, the format of LLM Compressor."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec

from graftwork.api import QuantizationContext, Recipe
from graftwork_quantization_standard import layouts
from graftwork_quantization_standard.base import Format, parse, refuse
from graftwork_quantization_standard.bits import centre, split_words, words_for
from graftwork_quantization_standard.reading import FLOATS, Decoded, Parts, Reading
from graftwork_quantization_standard.schemes import MXFP4, NVFP4, WHOLE, Scheme, Size, width_of

_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision", "dense"),
)


class _Numbers(msgspec.Struct):
    num_bits: Annotated[int, msgspec.Meta(ge=2)] = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[Size, Size] | None = None
    actorder: str | bool | None = None


class _Group(msgspec.Struct):
    weights: _Numbers | None = None
    input_activations: _Numbers | None = None
    format: str | None = None


class _Settings(msgspec.Struct):
    format: str = "dense"
    config_groups: dict[str, _Group] = {}
    sparsity_config: dict[str, Any] = {}


class CompressedTensors(Format):
    packs_on_load = False

    def __init__(self, context: QuantizationContext) -> None:
        super().__init__(context)
        settings = parse(context.settings, _Settings)
        groups = settings.config_groups.values()
        # Weights that are sparse but stored in full need nothing.
        if (sparsity := settings.sparsity_config.get("format", "dense")) != "dense":
            refuse("sparsity_config.format", sparsity, "Save it without sparse compression.")
        for key in ("transform_config", "moe_sparsity_config"):
            if context.settings.get(key):
                refuse(key, "{...}", "Use a checkpoint that was quantized without it.")
        for layout in (settings.format, *(group.format for group in groups)):
            if layout and layout not in _FORMATS:
                refuse("format", layout, f"These can: {', '.join(_FORMATS)}.")
        self.schemes += [_scheme(g.weights, g.input_activations) for g in groups if g.weights]

    def read(self, reading: Reading) -> Recipe | None:
        if reading.has("weight") and layouts.has_bytes(reading):
            is_int = reading.stored("weight").dtype == "int8"
            return layouts.read_bytes(reading, self._of("int" if is_int else "float"))
        if not reading.has("weight_packed", "weight_scale"):
            return None
        if reading.stored("weight_packed").dtype != "uint8":
            return _read_words(reading, self._of("int"))
        schemes = self._of("float", bits=4)
        scheme = reading.choose(schemes, lambda s: {"weight_scale": s.grid(reading.matrix)})
        factor = "weight_global_scale" if scheme == NVFP4 else None
        return layouts.read_e2m1(reading, scheme, "weight_packed", factor, divides=True)

    def skips(self, name: str) -> bool:
        return name.endswith(".weight_shape") or super().skips(name)

    def _of(self, kind: str, bits: int = 8) -> list[Scheme]:
        return [s for s in self.schemes if s.kind == kind and (kind == "int" or s.bits == bits)]


def _scheme(weights: _Numbers, inputs: _Numbers | None) -> Scheme:
    kind, bits, width = weights.type, weights.num_bits, width_of(weights.group_size)
    if bits > 8 or (kind == "float" and bits not in (4, 8)):
        refuse("num_bits", bits, "Weights may be integers of 2 to 8 bits, or floats of 4 or 8.")
    if (kind, bits) == ("float", 4):
        scheme = Scheme(kind, bits, width, symmetric=weights.symmetric)
        if scheme not in (NVFP4, MXFP4):
            refuse("weights", weights, "Four-bit floats must be NVFP4 or MXFP4.")
        return scheme
    height = 1
    if weights.block_structure:
        height, width = weights.block_structure
    elif weights.strategy == "tensor" or not (weights.strategy or weights.group_size):
        height = WHOLE
    rounds_inputs = bool(inputs and (inputs.type, inputs.num_bits) == (kind, bits))
    reordered = weights.actorder in (True, "group", "dynamic")
    return Scheme(kind, bits, width, height, weights.symmetric, reordered, rounds_inputs)


def _read_words(reading: Reading, schemes: Sequence[Scheme]) -> Recipe:
    layouts.refuse_transposed(reading)
    *stack, rows, inputs = reading.matrix.shape

    def shapes(scheme: Scheme) -> dict[str, Sequence[int]]:
        return {
            "weight_packed": (*stack, rows, words_for(inputs, scheme.bits)),
            "weight_scale": layouts.scale_shape(reading, "weight_scale", scheme),
        }

    scheme = reading.choose(schemes, shapes)
    bits, shape, grid = scheme.bits, shapes(scheme), scheme.grid(reading.matrix)
    reading.take("weight_packed", shape["weight_packed"], "int32")
    reading.take("weight_scale", shape["weight_scale"], *FLOATS)
    scheme = reading.settle(scheme, zeros="weight_zero_point", groups="weight_g_idx")
    has_zeros = reading.has("weight_zero_point")
    # Earlier releases leave the zero points unpacked.
    are_packed = has_zeros and reading.stored("weight_zero_point").dtype == "int32"
    if are_packed:
        reading.take("weight_zero_point", (*stack, words_for(rows, bits), grid[-1]), "int32")
    elif has_zeros:
        reading.take("weight_zero_point", shape["weight_scale"], "int8")

    def decode(parts: Parts) -> Decoded:
        zeros = parts.get("weight_zero_point")
        if zeros is not None:
            zeros = centre(split_words(zeros.mT, bits, rows), bits).mT if are_packed else zeros
            zeros = zeros.reshape(grid)
        values = centre(split_words(parts["weight_packed"], bits, inputs), bits)
        return Decoded(values, parts["weight_scale"].reshape(grid), zeros)

    return reading.recipe(scheme, decode)
