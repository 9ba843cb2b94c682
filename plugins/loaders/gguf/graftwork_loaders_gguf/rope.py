"""Restores a config's RoPE settings, some of which a file holds as tensors."""

from typing import Any

from graftwork.api import ConfigurationError
from graftwork_loaders_gguf.metadata import Metadata
from graftwork_loaders_gguf.reader import File
from graftwork_loaders_standard.config import Count

_FIXED, _SHORT, _LONG = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
ROPE_TENSORS = (_FIXED, _SHORT, _LONG)


def read_rope(file: File, keys: Metadata, head_dim: int) -> dict[str, Any]:
    width = keys.get("rope.dimension_count", Count, head_dim)
    stated, divisors = _stated_scaling(keys), _divisors(file, keys, width // 2)
    if stated and divisors:
        raise keys.refusal("rope.scaling.type", "can't be combined with the file's RoPE tensors")
    return {
        "rope_theta": keys.get("rope.freq_base", float, 10_000.0),
        "rope_scaling": stated or divisors,
        # The half keeps the product from being rounded down.
        "partial_rotary_factor": None if width == head_dim else (width + 0.5) / head_dim,
    }


def _stated_scaling(keys: Metadata) -> dict[str, Any] | None:
    kind = keys.get("rope.scaling.type", str, "linear")
    factor = keys.get("rope.scaling.factor", float) or keys.get("rope.scale_linear", float) or 1
    original = keys.get("rope.scaling.original_context_length", int)
    if kind not in ("none", "linear", "longrope", "yarn"):
        raise keys.refusal("rope.scaling.type", f"is {kind!r}, which is not supported")
    if kind in ("none", "longrope") or factor == 1:
        return None
    scaling = {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        scaling |= {
            "original_max_position_embeddings": original or None,
            "attention_factor": keys.get("rope.scaling.yarn_attn_factor", float),
            "beta_fast": keys.get("rope.scaling.yarn_beta_fast", float),
            "beta_slow": keys.get("rope.scaling.yarn_beta_slow", float),
            "truncate": keys.get("rope.scaling.yarn_truncate", bool),
        }
    return {key: value for key, value in scaling.items() if value is not None}


def _divisors(file: File, keys: Metadata, pairs: int) -> dict[str, Any] | None:
    """Llama 3's scaling is stored as a divisor for each frequency, which LongRoPE can express."""
    if file.tensors.keys().isdisjoint(ROPE_TENSORS):
        return None
    short, long = (_FIXED, _FIXED) if _FIXED in file.tensors else (_SHORT, _LONG)
    return {
        "rope_type": "longrope",
        "short_factor": _floats(file, short, pairs),
        "long_factor": _floats(file, long, pairs),
        "attention_factor": keys.get("rope.scaling.attn_factor", float, 1.0),
    }


def _floats(file: File, name: str, count: int) -> list[float]:
    tensor = file.tensors.get(name)
    if not tensor or (tensor.type.name, tensor.shape) != ("float32", (count,)):
        raise ConfigurationError(
            f"{name} in {file.path} is missing, or is not {count} float32 values. "
            "Convert the model again."
        )
    return list(tensor.data.cast("f"))
