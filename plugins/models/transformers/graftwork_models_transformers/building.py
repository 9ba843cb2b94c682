"""Finds a checkpoint's classes, and builds its modules without memory for their weights."""

import re
from os.path import expanduser
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers import __version__ as transformers_version
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from graftwork.api import ModelConfig
from graftwork_models_transformers.errors import UnsupportedError

_GENERATES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_LAYER_TYPES = {"attention", "full_attention", "sliding_attention", "chunked_attention"}
_UNSCALED = ("rope_theta", "partial_rotary_factor")
_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")


def build_skeleton(checkpoint: ModelConfig, device: torch.device) -> Any:
    """The causal model. What a checkpoint stores is on the meta device, the rest on `device`."""
    config = _read_config(checkpoint)
    model_class = _model_class(checkpoint, config)
    if config.sub_configs.get("text_config") is model_class.config_class:
        config = config.get_text_config()
    _check_config(config)
    config._attn_implementation = config._experts_implementation = "eager"
    # Not `from_config`, which changes the whole process's default dtype while it runs.
    with torch.device("meta"):
        model = model_class(config).eval().requires_grad_(False)
    _compute_buffers(model, device)
    return model


def stored_tensors(model: Any) -> dict[str, Tensor]:
    """The parameters and buffers that a checkpoint must hold. Tied ones appear under each name."""
    tensors: dict[str, Tensor] = model.state_dict(keep_vars=True)
    optional = model._keys_to_ignore_on_load_missing or ()
    return {
        name: tensor
        for name, tensor in tensors.items()
        if isinstance(tensor, nn.Parameter) or not any(re.search(p, name) for p in optional)
    }


def install(model: nn.Module, name: str, tensor: Tensor) -> None:
    """Make `tensor` the model's parameter or buffer of that name."""
    path, _, attribute = name.rpartition(".")
    owner = model.get_submodule(path)
    is_parameter = isinstance(getattr(owner, attribute), nn.Parameter)
    setattr(owner, attribute, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)


def _read_config(checkpoint: ModelConfig) -> Any:
    # Also a deep copy, which matters as config classes fill in nested values in place.
    values = PreTrainedConfig._decode_special_floats(dict(checkpoint.values))
    model_type = values.get("model_type")
    if model_type == "mistral" and "layer_types" in values:  # As AutoConfig reads it.
        model_type = values["model_type"] = "ministral"
    _place_scaling(values)
    known = CONFIG_MAPPING[model_type] if model_type in CONFIG_MAPPING else None  # noqa: SIM401
    config_class = _own_class(checkpoint, "AutoConfig", known)
    if config_class is None:
        raise UnsupportedError(
            f"transformers {transformers_version} doesn't know its model_type {model_type!r}"
        )
    config = config_class.from_dict(values)
    for part in (config, config.get_text_config()):
        part.return_dict = True
        for output in _OUTPUTS:
            if getattr(part, output, False):
                setattr(part, output, False)
    return config


def _place_scaling(values: dict[str, Any]) -> None:
    """A `rope_scaling` at the top scales the language model's own RoPE, as in native models.

    transformers would drop the stored base, or ignore the scaling beside a `text_config`.
    """
    if scaling := values.get("rope_scaling"):
        text = values.get("text_config") or values
        stored = text.get("rope_parameters") or {}
        kept = {key: stored[key] for key in _UNSCALED if key in stored and not text.get(key)}
        text["rope_scaling"] = kept | scaling


def _model_class(checkpoint: ModelConfig, config: Any) -> Any:
    known = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    model_class = _own_class(checkpoint, "AutoModelForCausalLM", known)
    architecture = checkpoint.architecture
    if model_class is None or not architecture.endswith((*_GENERATES, model_class.__name__)):
        raise UnsupportedError("it is not one of transformers' causal language models")
    return model_class


def _own_class(checkpoint: ModelConfig, role: str, known: Any) -> Any:
    """The class that the checkpoint brings for `role` if its code is trusted, else `known`."""
    reference, source = (checkpoint.values.get("auto_map") or {}).get(role), checkpoint.source
    if reference and source and source.trust_remote_code:
        # Unlike the Auto classes, this doesn't register the class for every later caller.
        return get_class_from_dynamic_module(
            reference,
            expanduser(source.path),
            cache_dir=source.download_dir and expanduser(source.download_dir),
            revision=source.revision,
        )
    if reference and known is None:
        raise UnsupportedError(
            f"it needs the checkpoint's own code ({reference}), which runs only with "
            "trust_remote_code. Read that code before you allow it"
        )
    return known


def _check_config(config: Any) -> None:
    """Some layers differ from plain attention only on sequences too long for the self-test."""
    text = config.get_text_config()
    if config.is_encoder_decoder or getattr(text, "add_cross_attention", False):
        raise UnsupportedError("it has cross-attention")
    if others := set(getattr(text, "layer_types", None) or ()) - _LAYER_TYPES:
        raise UnsupportedError(f"it has {' and '.join(sorted(others))} layers")


def _compute_buffers(model: Any, device: torch.device) -> None:
    """Fill buffers such as RoPE's frequencies through `_init_weights`, as transformers does."""
    stored = stored_tensors(model)
    owners: dict[str, Any] = {
        name: m for name, m in model.named_modules() if isinstance(m, PreTrainedModel)
    }
    buffers = model.named_buffers(remove_duplicate=False)
    computed = {name: buffer for name, buffer in buffers if name not in stored}
    for name, buffer in computed.items():
        blank = torch.nan if buffer.is_floating_point() else 0
        install(model, name, torch.full_like(buffer, blank, device=device))
    for path in dict.fromkeys(name.rpartition(".")[0] for name in computed):
        nearest = max((o for o in owners if not o or f"{path}.".startswith(f"{o}.")), key=len)
        owners[nearest]._init_weights(model.get_submodule(path))
    for name in computed:
        if model.get_buffer(name).isnan().any():
            raise UnsupportedError(f"its buffer {name} is neither stored nor set by _init_weights")
