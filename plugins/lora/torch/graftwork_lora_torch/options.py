"""The options of both backends, and the forms that `lora_paths` takes."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec

from graftwork.api import ConfigurationError, option

MAX_RANK = 1024
_Text = Annotated[str, msgspec.Meta(min_length=1, max_length=1024)]


@dataclass(frozen=True)
class LoraOptions:
    """Where LoRA adapters are kept."""

    max_loras_per_batch: int = option(
        8,
        "Slots on the device, and so the adapters in a step. The base model needs none.",
        aliases=("max_device_loras",),
        minimum=1,
        maximum=1024,
    )
    max_loaded_loras: int | None = option(
        None,
        "Adapters in host memory. Others are read again when they are needed. Default: all.",
        aliases=("max_host_loras",),
        minimum=1,
    )
    max_lora_rank: int | None = option(
        None,
        "The largest rank that fits a slot. Default: the largest in lora_paths, or else 64.",
        minimum=1,
        maximum=MAX_RANK,
    )
    lora_target_modules: tuple[str, ...] = option(
        (), "The only modules that adapters may change, such as q_proj. Default: all."
    )
    lora_eviction_policy: Literal["lru", "fifo"] = option(
        "lru", "Which idle adapter gives up its slot.", aliases=("device_lora_eviction_policy",)
    )
    lora_load_timeout: float = option(
        600.0, "Seconds after which the reading of a new adapter is given up.", minimum=0.001
    )

    def __post_init__(self) -> None:
        if (self.max_loaded_loras or self.max_loras_per_batch) < self.max_loras_per_batch:
            raise ConfigurationError(
                f"max_loaded_loras must be at least max_loras_per_batch, which is "
                f"{self.max_loras_per_batch}: the host keeps whatever is in a slot."
            )


class Listed(msgspec.Struct, forbid_unknown_fields=True):
    lora_name: _Text
    lora_path: _Text
    pinned: bool | None = None


def parse_paths(given: Sequence[Any] | Mapping[str, Any]) -> list[Listed]:
    if isinstance(given, Mapping):
        given = [{"lora_name": name, "lora_path": path} for name, path in given.items()]
    try:
        return [_parse_item(item) for item in given]
    except msgspec.MsgspecError as error:
        raise ConfigurationError(
            "Each of lora_paths must be PATH, NAME=PATH, or a JSON object with lora_name, "
            f"lora_path and perhaps pinned: {error}."
        ) from None


def _parse_item(item: Any) -> Listed:
    if isinstance(item, os.PathLike):
        item = {"lora_name": item, "lora_path": item}
    elif isinstance(item, str) and item.lstrip().startswith("{"):
        item = msgspec.json.decode(item)
    elif isinstance(item, str):
        name, named, path = item.partition("=")
        item = {"lora_name": name, "lora_path": path if named else name}
    return msgspec.convert(msgspec.to_builtins(item, enc_hook=_as_text), Listed)


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else None
