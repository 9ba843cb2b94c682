"""NVIDIA ModelOpt's FP8, NVFP4 and AWQ."""

from collections.abc import Sequence
from dataclasses import replace

import msgspec
import torch

from graftwork.api import ConfigurationError, QuantizationContext, Recipe
from graftwork_quantization_standard import AWQ_RECIPES, layouts
from graftwork_quantization_standard.base import Format, parse, refuse
from graftwork_quantization_standard.reading import FLOATS, Decoded, Parts, Reading
from graftwork_quantization_standard.schemes import NVFP4, WHOLE, Scheme, Size
from graftwork_quantization_standard.smoothing import smooth

_FP8 = Scheme("float", 8, height=WHOLE, rounds_inputs=True)
_INT4 = Scheme("int", 4, 128)
_ALGORITHMS = {
    "FP8": _FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": replace(_FP8, height=1),
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
    "NVFP4_AWQ": NVFP4,
    "W4A16_AWQ": _INT4,
    "W4A8_AWQ": _INT4,
}
_ROUNDED = {"fp8": _FP8, "nvfp4": NVFP4}


class _Layer(msgspec.Struct):
    quant_algo: str | None = None
    group_size: Size | None = None


class _Settings(_Layer):
    quantized_layers: dict[str, _Layer] = {}


class ModelOpt(Format):
    def __init__(self, context: QuantizationContext, recipe: str | None) -> None:
        super().__init__(context)
        known = [*_ROUNDED, *AWQ_RECIPES]
        if (recipe or not context.settings) and recipe not in known:
            raise ConfigurationError(
                f"To pack plain weights, modelopt_quant must be one of: {', '.join(known)}."
            )
        settings = parse(context.settings, _Settings)
        is_mixed = settings.quant_algo == "MIXED_PRECISION"
        layers = list(settings.quantized_layers.values()) if is_mixed else [settings]
        self.schemes += dict.fromkeys(s for one in layers if one.quant_algo for s in _schemes(one))
        algorithms = {str(layer.quant_algo).upper() for layer in layers}
        self._is_smoothed = not algorithms.isdisjoint(AWQ_RECIPES.values())
        self.takes_adapters = not self._is_smoothed
        if recipe in _ROUNDED and not context.settings:
            self.schemes.append(_ROUNDED[recipe])
        elif recipe and not context.settings:
            raise ConfigurationError(
                f"modelopt_quant={recipe} must calibrate as it loads. Leave load_format unset."
            )
        elif recipe and not self._follows(recipe, algorithms):
            raise ConfigurationError(
                f"The checkpoint is already quantized as {settings.quant_algo}, not {recipe}. "
                "Leave quantization and modelopt_quant unset."
            )

    def _follows(self, recipe: str, algorithms: set[str]) -> bool:
        if not (wanted := _ROUNDED.get(recipe)):
            return AWQ_RECIPES[recipe] in algorithms
        return any((s.kind, s.bits) == (wanted.kind, wanted.bits) for s in self.schemes)

    def read(self, reading: Reading) -> Recipe | None:
        if not layouts.has_bytes(reading):
            return None
        recipe = self._read_codes(reading)
        return smooth(recipe, reading.matrix, self.context.stored) if self._is_smoothed else recipe

    def _read_codes(self, reading: Reading) -> Recipe:
        wide = [scheme for scheme in self.schemes if scheme.bits == 8]
        integers = [scheme for scheme in self.schemes if scheme.kind == "int"]
        weight, has_floats = reading.stored("weight"), NVFP4 in self.schemes
        if not wide or weight.dtype == "uint8":
            # Integers pair up their rows, and floats their inputs.
            if integers and (not has_floats or weight.shape[-1:] == reading.matrix.shape[-1:]):
                return _read_int4(reading, integers)
            if has_floats:
                return layouts.read_e2m1(reading, NVFP4, "weight", "weight_scale_2")
        return layouts.read_bytes(reading, wide)


def _read_int4(reading: Reading, schemes: Sequence[Scheme]) -> Recipe:
    """A byte holds signed codes of two neighbouring rows, the first in its low half."""
    layouts.refuse_transposed(reading)
    *stack, rows, inputs = reading.matrix.shape
    scheme = reading.choose(schemes, lambda s: {"weight_scale": s.grid(reading.matrix)})
    reading.take("weight", (*stack, rows // 2, inputs), "uint8")
    reading.take("weight_scale", scheme.grid(reading.matrix), *FLOATS)
    if reading.has("weight_scale_2"):  # W4A8's, for kernels that go on to round weights to FP8.
        reading.take("weight_scale_2", reading.stored("weight_scale_2").shape, *FLOATS)

    def decode(parts: Parts) -> Decoded:
        pairs = parts["weight"].view(torch.int8)
        values = torch.stack([pairs << 4 >> 4, pairs >> 4], dim=-2).flatten(-3, -2)
        return Decoded(values, parts["weight_scale"])

    return reading.recipe(scheme, decode)


def _schemes(layer: _Layer) -> list[Scheme]:
    if not (scheme := _ALGORITHMS.get(str(layer.quant_algo).upper())):
        refuse("quant_algo", layer.quant_algo, f"These can: {', '.join(_ALGORITHMS)}.")
    if scheme == NVFP4 and layer.group_size not in (None, NVFP4.width):
        refuse("group_size", layer.group_size, "NVFP4 has groups of 16.")
    if scheme != _INT4:
        return [scheme]
    widths = [layer.group_size] if layer.group_size else [128, 64, 32]
    return [replace(scheme, width=width) for width in widths]


def build(context: QuantizationContext) -> ModelOpt:
    return ModelOpt(context, context.options.modelopt_quant)


def build_fp8(context: QuantizationContext) -> ModelOpt:
    return ModelOpt(context, "fp8")


def build_fp4(context: QuantizationContext) -> ModelOpt:
    return ModelOpt(context, "nvfp4")
