"""Finds a quantized checkpoint's description, which older packers keep outside config.json."""

from collections.abc import Mapping
from typing import Any

from graftwork_loaders_standard.files import Files, check_inside, read_json

_AUTO_GPTQ = "quantize_config.json"
_METHODS = {"hf_quant_config.json": "modelopt", _AUTO_GPTQ: "gptq", "quant_config.json": "awq"}
_TELLING_KEYS = {
    "quant_algo": "modelopt",
    "load_in_4bit": "bitsandbytes",
    "load_in_8bit": "bitsandbytes",
}


def read_quantization(
    files: Files, stated: dict[str, Any] | None, config: Mapping[str, Any]
) -> dict[str, Any]:
    """`stated` is the `quantization_config` of `config`."""
    if not stated and isinstance(older := config.get("compression_config"), dict):
        stated = {"quant_method": "compressed-tensors", **older}
    stated = _flatten(stated or {})
    if stated.get("quant_method"):
        return stated
    for name, method in _METHODS.items():
        if files.has(name):
            own = _flatten(read_json(files.fetch(name)))
            return stated | own | {"quant_method": own.get("quant_method") or method}
    told = next((method for key, method in _TELLING_KEYS.items() if stated.get(key)), None)
    return stated | {"quant_method": told} if told else stated


def packers_file(files: Files, suffix: str) -> str | None:
    """The weights' file, if AutoGPTQ has given it a name of its own."""
    if not files.has(_AUTO_GPTQ):
        return None
    values = read_json(path := files.fetch(_AUTO_GPTQ))
    usual = f"gptq_model-{values.get('bits')}bit-{values.get('group_size')}g"
    [name] = check_inside([f"{values.get('model_file_base_name') or usual}{suffix}"], path)
    return name if files.has(name) else None


def _flatten(settings: dict[str, Any]) -> dict[str, Any]:
    """ModelOpt may keep its settings one level down."""
    nested = settings.get("quantization")
    return settings | nested if isinstance(nested, dict) else settings
