"""Finds a quantized checkpoint's description, which older packers keep outside config.json."""

from collections.abc import Mapping
from typing import Any

from graftwork_loaders_standard.files import Files, read_json

_METHODS = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}


def read_quantization(
    files: Files, stated: dict[str, Any] | None, config: Mapping[str, Any]
) -> dict[str, Any]:
    """`stated` is the `quantization_config` of `config`."""
    if not stated and isinstance(older := config.get("compression_config"), dict):
        stated = {"quant_method": "compressed-tensors", **older}
    if stated and stated.get("quant_method"):
        return stated
    for name, method in _METHODS.items():
        if files.has(name):
            values = read_json(files.fetch(name))
            nested = values.get("quantization")
            own = nested if isinstance(nested, dict) else values
            return (stated or {}) | own | {"quant_method": own.get("quant_method") or method}
    return stated or {}
