"""Reads quantized checkpoints, and packs plain weights as they load."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from graftwork.api import Provider, hookimpl, option

_COMPRESSED = ("compressed-tensors", "compressed_tensors")
_MODELOPT = ("modelopt", "modelopt_fp8", "modelopt_fp4")

AWQ_RECIPES = {"int4_awq": "W4A16_AWQ", "w4a8_awq": "W4A8_AWQ", "nvfp4_awq": "NVFP4_AWQ"}
"""The `quant_algo` of each recipe that calibrates."""


@dataclass(frozen=True)
class ModelOptOptions:
    modelopt_quant: str | None = option(
        None,
        "Pack plain weights by this recipe of ModelOpt's: fp8 or nvfp4, or with its library to "
        "calibrate, int4_awq, w4a8_awq or nvfp4_awq.",
    )

    @property
    def modelopt_awq(self) -> bool:
        return self.modelopt_quant in AWQ_RECIPES


@hookimpl
def graftwork_quantizations() -> Iterator[Provider]:
    yield Provider(
        "fp8",
        f"{__name__}.eight_bits:build_fp8",
        summary="8-bit floats, from a checkpoint or packed on load",
        aliases=("w8a8_fp8", "fbgemm_fp8"),
        handles=_one_of("fp8", "w8a8_fp8", "fbgemm_fp8", *_COMPRESSED),
    )
    yield Provider(
        "w8a8_int8",
        f"{__name__}.eight_bits:build_int8",
        summary="8-bit integers, from a checkpoint or packed on load",
        handles=_one_of("w8a8_int8", *_COMPRESSED),
    )
    yield Provider(
        "int4",
        f"{__name__}.int4:Int4",
        summary="Plain weights rounded to 4-bit integers, in groups of 128",
        handles=_one_of(),
    )
    yield Provider(
        "awq",
        f"{__name__}.awq:Awq",
        summary="AWQ checkpoints",
        aliases=("awq_marlin",),
        handles=_one_of("awq"),
    )
    yield Provider(
        "gptq",
        f"{__name__}.gptq:Gptq",
        summary="GPTQ checkpoints",
        aliases=("gptq_marlin",),
        handles=_one_of("gptq"),
    )
    yield Provider(
        "auto-round",
        f"{__name__}.auto_round:AutoRound",
        summary="AutoRound's integer checkpoints",
        handles=_one_of("auto-round", "auto_round", "intel/auto-round"),
    )
    yield Provider(
        "compressed-tensors",
        f"{__name__}.compressed:CompressedTensors",
        summary="LLM Compressor's checkpoints",
        handles=_one_of(*_COMPRESSED),
    )
    yield Provider(
        "mxfp4",
        f"{__name__}.mxfp4:Mxfp4",
        summary="4-bit floats as gpt-oss has them, from a checkpoint or packed on load",
        handles=_one_of("mxfp4"),
    )
    yield Provider(
        "modelopt",
        f"{__name__}.modelopt:build",
        summary="ModelOpt's FP8, NVFP4 and AWQ, from a checkpoint or packed on load",
        options=ModelOptOptions,
        selected_by="modelopt_quant",
        handles=_one_of(*_MODELOPT),
    )
    for kind in ("fp8", "fp4"):
        yield Provider(
            f"modelopt_{kind}",
            f"{__name__}.modelopt:build_{kind}",
            summary=f"The {kind.upper()} half of modelopt",
            handles=_one_of(*_MODELOPT),
        )


@hookimpl
def graftwork_loaders() -> Iterator[Provider]:
    yield Provider(
        "modelopt",
        f"{__name__}.calibrated:CalibratedLoader",
        summary="safetensors or pt, calibrated once for an AWQ recipe of modelopt_quant",
        options=ModelOptOptions,
        selected_by="modelopt_awq",
    )


def _one_of(*methods: str) -> Callable[[str], bool]:
    return lambda method: method.lower() in methods
