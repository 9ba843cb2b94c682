"""Restores the config.json from which llama.cpp's converter made a file."""

import logging
from collections.abc import Callable
from typing import Any

from graftwork.api import ConfigurationError
from graftwork_loaders_gguf.metadata import Metadata
from graftwork_loaders_gguf.reader import File
from graftwork_loaders_gguf.rope import read_rope
from graftwork_loaders_standard.config import Count

logger = logging.getLogger("graftwork")

Values = dict[str, Any]
_WITHOUT_EFFECT = (
    "attention.layer_norm_epsilon",
    "expert_count",
    "expert_shared_feed_forward_length",
    "expert_used_count",
    "pooling_type",
    "rope.scaling.finetuned",
)


def architecture_of(file: File) -> str:
    name: str = Metadata(file, "general").require("architecture", str)
    if name not in _ARCHITECTURES:
        raise ConfigurationError(
            f"{file.path} holds the architecture {name!r}. From GGUF files, only "
            f"{', '.join(_ARCHITECTURES)} can be read. Use the model's safetensors checkpoint."
        )
    return name


def read_values(file: File) -> Values:
    architecture = architecture_of(file)
    keys = Metadata(file, architecture)
    values = _common(file, keys)
    values |= read_rope(file, keys, values["head_dim"])
    values |= _ARCHITECTURES[architecture](keys, values)
    if unread := [key for key in keys.unread() if key not in _WITHOUT_EFFECT]:
        logger.warning("%s has unknown settings, which are ignored: %s.", file.path, unread)
    return {key: value for key, value in values.items() if value is not None}


def _common(file: File, keys: Metadata) -> Values:
    hidden, heads = keys.require("embedding_length", Count), _size(keys, "attention.head_count")
    head_dim = keys.get("attention.key_length", Count, hidden // heads)
    if keys.get("attention.value_length", Count, head_dim) != head_dim:
        raise keys.refusal("attention.value_length", "differs from the keys' length")
    tokens = Metadata(file, "tokenizer.ggml").get("tokens", list, ())
    return {
        "vocab_size": keys.get("vocab_size", Count, len(tokens)),
        "max_position_embeddings": keys.require("context_length", Count),
        "num_hidden_layers": keys.require("block_count", Count),
        "hidden_size": hidden,
        "intermediate_size": _size(keys, "feed_forward_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": _size(keys, "attention.head_count_kv", heads),
        "head_dim": head_dim,
        "rms_norm_eps": keys.require("attention.layer_norm_rms_epsilon", float),
        "is_causal": keys.get("attention.causal", bool),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "attention_bias": "blk.0.attn_output.bias" in file.tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in file.tensors,
    }


def _size(keys: Metadata, key: str, default: int | None = None) -> int:
    """One that a file may state for each layer."""
    kind = Count | list[Count]
    stated = keys.get(key, kind, default) if default else keys.require(key, kind)
    sizes: set[int] = set(stated) if isinstance(stated, list) else {stated}
    if len(sizes) != 1:
        raise keys.refusal(key, "differs between layers, which is not supported")
    return sizes.pop()


def _family(name: str, model_type: str) -> Values:
    return {"architectures": [f"{name}ForCausalLM"], "model_type": model_type}


def _experts(keys: Metadata) -> Values:
    return {
        "num_local_experts": keys.require("expert_count", Count),
        "num_experts_per_tok": keys.require("expert_used_count", Count),
    }


def _llama(keys: Metadata, common: Values) -> Values:
    if keys.get("expert_count", int):
        return _family("Mixtral", "mixtral") | _experts(keys)
    return _family("Llama", "llama")


def _qwen3_moe(keys: Metadata, common: Values) -> Values:
    inner = keys.require("expert_feed_forward_length", Count)
    own = {"moe_intermediate_size": inner, "norm_topk_prob": True}
    return _family("Qwen3Moe", "qwen3_moe") | _experts(keys) | own


def _gemma(keys: Metadata, common: Values, *, layers_of_27b: int) -> Values:
    # The file doesn't hold attention's scale. llama.cpp too knows the exception by its depth.
    scalar = common["head_dim"]
    if common["num_hidden_layers"] == layers_of_27b:
        scalar = common["hidden_size"] // common["num_attention_heads"]
    return {
        "query_pre_attn_scalar": scalar,
        "sliding_window": keys.get("attention.sliding_window", int) or None,
        "attn_logit_softcapping": keys.get("attn_logit_softcapping", float),
        "final_logit_softcapping": keys.get("final_logit_softcapping", float) or None,
    }


def _gemma2(keys: Metadata, common: Values) -> Values:
    return _family("Gemma2", "gemma2") | _gemma(keys, common, layers_of_27b=46)


def _gemma3(keys: Metadata, common: Values) -> Values:
    own = _gemma(keys, common, layers_of_27b=62)
    period = keys.get("attention.sliding_window_pattern", Count, 6)
    own["sliding_window_pattern"] = period if own["sliding_window"] else 1
    own["rope_local_base_freq"] = keys.get("rope.freq_base_swa", float)
    return _family("Gemma3", "gemma3_text") | own


def _phi3(keys: Metadata, common: Values) -> Values:
    return _family("Phi3", "phi3") | {
        "sliding_window": keys.get("attention.sliding_window", int) or None,
        "original_max_position_embeddings": keys.get("rope.scaling.original_context_length", Count),
    }


def _granite(keys: Metadata, common: Values) -> Values:
    if not keys.get("rope.scaling.finetuned", bool, True):
        raise keys.refusal("rope.scaling.finetuned", "turns RoPE off, which is not supported")
    return _family("Granite", "granite") | {
        "attention_multiplier": keys.get("attention.scale", float, common["head_dim"] ** -0.5),
        "embedding_multiplier": keys.get("embedding_scale", float),
        "residual_multiplier": keys.get("residual_scale", float),
        "logits_scaling": keys.get("logit_scale", float),
    }


_ARCHITECTURES: dict[str, Callable[[Metadata, Values], Values]] = {
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "granite": _granite,
    "llama": _llama,
    "phi3": _phi3,
    "qwen2": lambda keys, common: _family("Qwen2", "qwen2"),
    "qwen3": lambda keys, common: _family("Qwen3", "qwen3"),
    "qwen3moe": _qwen3_moe,
}
