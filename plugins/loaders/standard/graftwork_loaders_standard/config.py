"""Turns config.json and generation_config.json into a `ModelConfig`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from graftwork.api import ConfigurationError, ModelConfig
from graftwork_loaders_standard.files import CONFIG, Files, read_json
from graftwork_loaders_standard.quantization import read_quantization

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(gt=0)]
TokenId = Annotated[int, msgspec.Meta(ge=0)]

GENERATION_CONFIG = "generation_config.json"
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_ROBERTA = ("roberta", "xlm-roberta")
_GEMMA3 = ("gemma3", "gemma3_text")


class _Rope(msgspec.Struct):
    rope_type: str | None = None
    type: str | None = None
    factor: Annotated[float, msgspec.Meta(gt=0, le=1e9)] | None = None
    original_max_position_embeddings: Count | None = None


class _Model(msgspec.Struct):
    architectures: Annotated[list[str], msgspec.Meta(min_length=1)]
    vocab_size: Count
    model_type: str | None = None
    max_position_embeddings: Count = 2048
    eos_token_id: TokenId | list[TokenId] | None = None
    pad_token_id: int | None = None
    dtype: str | None = None
    torch_dtype: str | None = None
    rope_scaling: _Rope | None = None
    rope_parameters: _Rope | None = None
    quantization_config: dict[str, Any] | None = None


class _Generation(msgspec.Struct):
    eos_token_id: TokenId | list[TokenId] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None


def read_config(files: Files, overrides: Mapping[str, Any]) -> ModelConfig:
    path = files.fetch(CONFIG)
    stored = read_json(path)
    values = {**stored, **overrides}
    if all(isinstance(each.get("text_config"), dict) for each in (stored, overrides)):
        values["text_config"] = stored["text_config"] | overrides["text_config"]
    return describe(values, path, files)


def describe(values: dict[str, Any], path: Path, files: Files) -> ModelConfig:
    """`values` has the keys of config.json, and was read from `path`. `files` may add to it."""
    # A model of several parts keeps its language model's sizes one level down, as may a draft head.
    text = values.get("text_config") or values.get("transformer_layer_config")
    flat = {**text, **values} if isinstance(text, dict) else values
    model = _check(_implied(flat) | flat, _Model, path)
    generation = _read_generation(files)
    eos_token_ids = [*_as_list(model.eos_token_id), *_as_list(generation.eos_token_id)]
    return ModelConfig(
        architecture=model.architectures[0],
        vocab_size=model.vocab_size,
        max_length=_max_length(model),
        eos_token_ids=tuple(dict.fromkeys(eos_token_ids)),
        dtype=model.dtype or model.torch_dtype,
        sampling_defaults=_sampling_defaults(generation),
        values=values,
        quantization=read_quantization(files, model.quantization_config, flat),
    )


def _implied(values: Mapping[str, Any]) -> dict[str, Any]:
    """The sizes that published configs omit, or state under another key."""
    if values.get("model_type") in _GEMMA3:
        return {"vocab_size": 262_208, "max_position_embeddings": 131_072}
    if values.get("model_type") in ("bert", *_ROBERTA):
        return {"max_position_embeddings": 512, "pad_token_id": 1}
    return {"max_position_embeddings": values["n_positions"]} if "n_positions" in values else {}


def _read_generation(files: Files) -> _Generation:
    if not files.has(GENERATION_CONFIG):
        return _Generation()
    path = files.fetch(GENERATION_CONFIG)
    return _check(read_json(path), _Generation, path)


def _check(values: Mapping[str, Any], schema: type[T], path: Path) -> T:
    try:
        return msgspec.convert(values, schema)
    except msgspec.ValidationError as error:
        raise ConfigurationError(f"{path} is not valid: {error}.") from None


def _as_list(token_ids: int | list[int] | None) -> list[int]:
    return [token_ids] if isinstance(token_ids, int) else token_ids or []


def _max_length(model: _Model) -> int:
    stated = model.max_position_embeddings
    if model.model_type in _ROBERTA:  # Its positions start past the padding token's id.
        return stated - (model.pad_token_id or 0) - 1
    rope = model.rope_scaling or model.rope_parameters
    if not rope or not rope.factor or (rope.rope_type or rope.type) not in ("linear", "yarn"):
        return stated
    if model.model_type in _GEMMA3:  # It was trained with its scaling, up to the stated length.
        return stated
    # The stated maximum already includes the factor if the original one is that much smaller.
    return max(stated, int((rope.original_max_position_embeddings or stated) * rope.factor))


def _sampling_defaults(generation: _Generation) -> dict[str, float]:
    values = {name: getattr(generation, name) for name in _SAMPLING}
    if values["top_k"] == 0:  # How transformers spells "off".
        values["top_k"] = -1
    return {name: value for name, value in values.items() if value is not None}
