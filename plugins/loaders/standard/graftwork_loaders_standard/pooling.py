"""Turns a classifier's config, or sentence-transformers' files, into a `PoolingConfig`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, TypeVar, get_args

import msgspec
from msgspec import Meta, Struct

from graftwork.api import (
    ConfigurationError,
    Dense,
    DenseActivation,
    ModelConfig,
    PoolingConfig,
    PoolingMode,
)
from graftwork_loaders_standard.config import Count
from graftwork_loaders_standard.files import CONFIG, Files, read_any_json

T = TypeVar("T")

DENSE_SUFFIX = "/linear"
"""A Dense module's tensors are named by its folder, this, and `.weight` or `.bias`."""

_MODULES = "modules.json"
_SETTINGS = "config_sentence_transformers.json"
_TRANSFORMER = "sentence_bert_config.json"
_OLD_MODES: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_Vector = Literal["sentence_embedding"]


class _Module(Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        is_standard = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if is_standard else self.type


class _Settings(Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    activation_fn: str | None = None
    truncate_dim: None = None


class _Transformer(Struct, forbid_unknown_fields=True):
    max_seq_length: Count | None = None
    do_lower_case: bool = False
    transformer_task: Literal["feature-extraction", "sequence-classification"] | None = None
    modality_config: dict[Literal["text"], Any] = {}
    module_output_name: Literal["token_embeddings", "scores"] | None = None
    unpad_inputs: bool | None = None  # Changes the speed alone.


class _Tokenizer(Struct):
    model_max_length: float | None = None


class _Pooling(Struct):
    pooling_mode: PoolingMode | Annotated[list[PoolingMode], Meta(min_length=1)] | None = None
    include_prompt: bool = True


class _Normalize(Struct, forbid_unknown_fields=True):
    module_input_name: _Vector | None = None
    module_output_name: _Vector | None = None


class _Dense(_Normalize, kw_only=True):
    in_features: Count
    out_features: Count
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False


class _Classifier(Struct):
    id2label: dict[int, str] | None = None
    num_labels: Annotated[int, Meta(gt=0, le=2**20)] = 2
    problem_type: str | None = None
    pad_token_id: int | None = None
    sentence_transformers: _Settings | None = None
    sbert_ce_default_activation_function: str | None = None


def read_pooling(files: Files, model: ModelConfig) -> PoolingConfig:
    modules = _read(files, _MODULES, list[_Module]) if files.has(_MODULES) else []
    settings, config = _Settings(), PoolingConfig()
    if modules:
        if modules[0].kind != "Transformer" or modules[0].path:
            raise _unsupported(_MODULES, "the first module is no Transformer in the top folder")
        settings = _read(files, _SETTINGS, _Settings, optional=True)
        config = _text_settings(files, settings)
    if model.classifies:
        if modules[1:] or config.prefix:
            raise _unsupported(_MODULES, "a classifier has further modules or a default prompt")
        return _with_labels(config, model.values, settings)
    return _with_modules(config, files, modules[1:]) if modules else config


def _text_settings(files: Files, settings: _Settings) -> PoolingConfig:
    name = settings.default_prompt_name
    if name is not None and name not in settings.prompts:
        raise _unsupported(_SETTINGS, f"default_prompt_name {name!r} is not among the prompts")
    transformer = _read(files, _TRANSFORMER, _Transformer, optional=True)
    length = transformer.max_seq_length
    if length is None:
        stated = _read(files, "tokenizer_config.json", _Tokenizer, optional=True).model_max_length
        length = int(stated) if stated and 0 < stated < 2**31 else None
    return PoolingConfig(
        max_length=length,
        prefix=(settings.prompts[name] or "") if name else "",
        lower_case=transformer.do_lower_case,
    )


def _with_labels(
    config: PoolingConfig, values: Mapping[str, Any], settings: _Settings
) -> PoolingConfig:
    model = _convert(values, _Classifier, CONFIG)
    names = model.id2label or {index: f"LABEL_{index}" for index in range(model.num_labels)}
    if sorted(names) != list(range(len(names))):
        raise _unsupported(CONFIG, "the keys of id2label don't count up from 0")
    path = (
        settings.activation_fn
        or (model.sentence_transformers or _Settings()).activation_fn
        or model.sbert_ce_default_activation_function
        or "torch.nn.Identity"
    )
    label_activation: Any = "softmax"
    if model.problem_type == "regression":
        label_activation = "identity"
    elif len(names) == 1 or model.problem_type == "multi_label_classification":
        label_activation = "sigmoid"
    return replace(
        config,
        steps=(),
        labels=tuple(names[index] for index in range(len(names))),
        label_activation=label_activation,
        pair_activation=_activation(path, ("identity", "sigmoid", "tanh"), CONFIG),
        pad_token_id=model.pad_token_id,
    )


def _with_modules(config: PoolingConfig, files: Files, modules: list[_Module]) -> PoolingConfig:
    if not modules or modules[0].kind != "Pooling":
        raise _unsupported(_MODULES, "the Transformer is not followed by Pooling")
    name = _config_of(modules[0])
    values = _read(files, name, dict[str, Any])
    pooling = _convert(values, _Pooling, name)
    if config.prefix and not pooling.include_prompt:
        raise _unsupported(name, "include_prompt is false, and there is a default prompt")
    modes = pooling.pooling_mode or [m for key, m in _OLD_MODES.items() if values.get(key)]
    return replace(
        config,
        modes=(modes,) if isinstance(modes, str) else tuple(modes) or ("mean",),
        steps=tuple(_step(files, module) for module in modules[1:]),
    )


def _step(files: Files, module: _Module) -> Dense | Literal["normalize"]:
    name = _config_of(module)
    if module.kind == "Normalize":
        _read(files, name, _Normalize, optional=True)
        return "normalize"
    if module.kind != "Dense":
        raise _unsupported(_MODULES, f"{module.type} is neither Dense nor Normalize")
    dense = _read(files, name, _Dense)
    if dense.use_residual:
        raise _unsupported(name, "use_residual is set")
    return Dense(
        name=module.path + DENSE_SUFFIX,
        inputs=dense.in_features,
        outputs=dense.out_features,
        bias=dense.bias,
        activation=_activation(dense.activation_function, get_args(DenseActivation), name),
    )


def _config_of(module: _Module) -> str:
    path = PurePosixPath(module.path)
    if path.is_absolute() or ".." in path.parts or not path.parts:
        raise _unsupported(_MODULES, f"{module.path!r} is no folder within the checkpoint")
    return f"{module.path}/{CONFIG}"


def _activation(path: str, known: tuple[str, ...], file: str) -> Any:
    name = path.rpartition(".")[2].lower()
    if not path.startswith("torch.") or name not in known:
        raise _unsupported(file, f"the activation {path} is not torch's {' or '.join(known)}")
    return name


def _read(files: Files, name: str, schema: type[T], *, optional: bool = False) -> T:
    if optional and not files.has(name):
        return schema()
    return _convert(read_any_json(files.fetch(name)), schema, name)


def _convert(values: Any, schema: type[T], file: str) -> T:
    try:
        return msgspec.convert(values, schema, str_keys=True)
    except msgspec.ValidationError as error:
        raise _unsupported(file, str(error)) from None


def _unsupported(file: str, reason: str) -> ConfigurationError:
    return ConfigurationError(
        f"The checkpoint's {file} can't be applied: {reason}. Correct the file if that is a "
        "mistake, or use another model."
    )
