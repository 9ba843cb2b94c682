"""NVIDIA ModelOpt's FP8 and NVFP4."""

from dataclasses import replace

import msgspec

from graftwork.api import ConfigurationError, QuantizationContext, Recipe
from graftwork_quantization_standard import layouts
from graftwork_quantization_standard.base import Format, parse, refuse
from graftwork_quantization_standard.reading import Reading
from graftwork_quantization_standard.schemes import NVFP4, WHOLE, Scheme, Size

_FP8 = Scheme("float", 8, height=WHOLE, rounds_inputs=True)
_ALGORITHMS = {
    "FP8": _FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": replace(_FP8, height=1),
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
}
_RECIPES = {"fp8": _FP8, "nvfp4": NVFP4}


class _Layer(msgspec.Struct):
    quant_algo: str | None = None
    group_size: Size | None = None


class _Settings(_Layer):
    quantized_layers: dict[str, _Layer] = {}


class ModelOpt(Format):
    def __init__(self, context: QuantizationContext, recipe: str | None) -> None:
        super().__init__(context)
        if (recipe or not context.settings) and recipe not in _RECIPES:
            raise ConfigurationError(
                "To pack plain weights, modelopt_quant must be fp8 or nvfp4. For a recipe that "
                "needs calibration, such as int4_awq, quantize ahead of time with LLM Compressor "
                "or AutoRound, and serve that checkpoint."
            )
        settings = parse(context.settings, _Settings)
        is_mixed = settings.quant_algo == "MIXED_PRECISION"
        layers = settings.quantized_layers.values() if is_mixed else [settings]
        self.schemes += dict.fromkeys(_scheme(layer) for layer in layers if layer.quant_algo)
        if recipe and not context.settings:
            self.schemes.append(_RECIPES[recipe])
        elif recipe and all(scheme.bits != _RECIPES[recipe].bits for scheme in self.schemes):
            raise ConfigurationError(
                f"The checkpoint is already quantized as {settings.quant_algo}, not {recipe}. "
                "Leave quantization and modelopt_quant unset."
            )

    def read(self, reading: Reading) -> Recipe | None:
        if not layouts.has_bytes(reading):
            return None
        wide = [scheme for scheme in self.schemes if scheme.bits == 8]
        if NVFP4 in self.schemes and (not wide or reading.stored("weight").dtype == "uint8"):
            return layouts.read_e2m1(reading, NVFP4, "weight", "weight_scale_2")
        return layouts.read_bytes(reading, wide)


def _scheme(layer: _Layer) -> Scheme:
    if not (scheme := _ALGORITHMS.get(str(layer.quant_algo).upper())):
        refuse("quant_algo", layer.quant_algo, f"These can: {', '.join(_ALGORITHMS)}.")
    if scheme == NVFP4 and layer.group_size not in (None, NVFP4.width):
        refuse("group_size", layer.group_size, "NVFP4 has groups of 16.")
    return scheme


def build(context: QuantizationContext) -> ModelOpt:
    return ModelOpt(context, context.options.modelopt_quant)


def build_fp8(context: QuantizationContext) -> ModelOpt:
    return ModelOpt(context, "fp8")


def build_fp4(context: QuantizationContext) -> ModelOpt:
    return ModelOpt(context, "nvfp4")
