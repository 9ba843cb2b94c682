"""PEFT's `adapter_config.json`: each setting is applied, known to be harmless, or refused."""

import re
from typing import Annotated, Any, TypeVar

import msgspec

from graftwork.api import RequestError

T = TypeVar("T")

_Rank = Annotated[int, msgspec.Meta(ge=1)]

# They matter only to training, or to a setting that is refused. The matrices of a `fan_in_fan_out`
# module are stored like any other's.
_HARMLESS = {
    "astra_config", "auto_mapping", "base_model_name_or_path", "corda_config", "eva_config",
    "fan_in_fan_out", "inference_mode", "layers_pattern", "loftq_config", "lora_dropout",
    "lora_ga_config", "megatron_core", "merge_weights", "peft_version", "qalora_group_size",
    "revision", "runtime_config", "task_type",
}  # fmt: skip
_TRAINERS_NOTES = "unsloth_"
# The others, such as PiSSA's, move part of the base weights into the adapter.
_PLAIN_STARTS = ("gaussian", "eva", "orthogonal", "mica", "nora")


class Config(msgspec.Struct, kw_only=True):
    peft_type: str = "LORA"
    r: _Rank = 8
    lora_alpha: float = 8
    use_rslora: bool | None = None
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, float] | None = None
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    bias: str = "none"
    init_lora_weights: bool | str | None = True
    ensure_weight_tying: bool | None = None

    def rank(self, module: str) -> int:
        return _by_pattern(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        alpha = _by_pattern(self.alpha_pattern, module, self.lora_alpha)
        return float(alpha / self.rank(module) ** (0.5 if self.use_rslora else 1))

    def adapts(self, module: str) -> bool:
        """PEFT would ignore the tensors of a module for which this is false."""
        wanted, layers = self.target_modules, self.layers_to_transform
        if self.exclude_modules and _is_among(module, self.exclude_modules):
            return False
        if not wanted or wanted == "all-linear" or (isinstance(wanted, list) and module in wanted):
            return True
        if layers is not None and layers != []:
            index = next((int(part) for part in module.split(".") if part.isdecimal()), None)
            if index not in (layers if isinstance(layers, list) else [layers]):
                return False
        return _is_among(module, wanted)


def parse_config(text: bytes) -> tuple[Config, list[str]]:
    """The config, and those of its settings that can't be applied."""
    try:
        values = msgspec.json.decode(text.decode("utf-8-sig"), type=dict[str, Any])
        config = msgspec.convert(values, Config)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise RequestError(f"Its adapter_config.json is invalid: {error}.") from None
    if config.peft_type.upper() != "LORA":
        raise RequestError(f"Its peft_type is {config.peft_type}, and only LORA is supported.")
    known = _HARMLESS.union(Config.__struct_fields__)
    # A setting that is new to us may change the maths as well as one that we know to.
    unknown = (name for name, value in values.items() if _is_on(name, value) and name not in known)
    refused = [name for name in unknown if not name.startswith(_TRAINERS_NOTES)]
    if config.bias != "none":
        refused.append(f"bias={config.bias}")
    if isinstance(start := config.init_lora_weights, str) and start.lower() not in _PLAIN_STARTS:
        refused.append(f"init_lora_weights={start}")
    return config, refused


def _is_on(name: str, value: Any) -> bool:
    """PEFT takes an empty config for a variant, such as KaSA, as that variant's defaults."""
    return bool(value) or (value == {} and name.endswith("_config"))


def _by_pattern(patterns: dict[str, T] | None, module: str, default: T) -> T:
    for pattern, value in (patterns or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module):
            return value
    return default


def _is_among(module: str, names: list[str] | str) -> bool:
    if isinstance(names, str):
        return bool(re.fullmatch(names, module))
    return any(f".{module}".endswith(f".{name}") for name in names)
