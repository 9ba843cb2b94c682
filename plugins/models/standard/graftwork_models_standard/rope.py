"""Rotary frequencies under each scaling.

Cached keys are shared between requests, so the frequencies can't follow a request's length. A
scaling that depends on the length is fixed at its value for the engine's `context_length`.
"""

import logging
import math
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor

from graftwork.api import ConfigurationError, ModelContext
from graftwork.layers import Rotary
from graftwork_models_standard.config import DecoderConfig, Positive, parse

logger = logging.getLogger("graftwork")


class Rope(msgspec.Struct, kw_only=True, frozen=True):
    """Unscaled RoPE. Subclasses add the keys of their `rope_type`."""

    head_dim: int
    """How much of a head is rotated."""
    context_length: int
    max_position_embeddings: int
    original_max_position_embeddings: Annotated[int, msgspec.Meta(gt=1)]
    rope_theta: Annotated[float, msgspec.Meta(gt=1)]

    def frequencies(self) -> Tensor:
        return self._from_base(self.rope_theta)

    def scale(self) -> float:
        return 1.0

    def sharpening(self) -> float:
        """What DeepSeek's attention multiplies its scores by, besides `scale`."""
        return 1.0

    def _from_base(self, base: float) -> Tensor:
        exponents = torch.arange(0, self.head_dim, 2, dtype=torch.float32) / self.head_dim
        return torch.pow(base, exponents).reciprocal()

    def _blend(self, factor: float, share: Tensor) -> Tensor:
        """Each frequency, moved by its `share` of the way to `factor` times slower."""
        plain = self._from_base(self.rope_theta)
        return torch.lerp(plain, plain / factor, share.clamp(0, 1))


class LinearRope(Rope, kw_only=True, frozen=True):
    factor: Positive

    def frequencies(self) -> Tensor:
        return super().frequencies() / self.factor


class DynamicRope(Rope, kw_only=True, frozen=True):
    factor: Positive

    def frequencies(self) -> Tensor:
        excess = max(self.context_length / self.max_position_embeddings - 1, 0)
        growth = (1 + self.factor * excess) ** (self.head_dim / (self.head_dim - 2))
        return self._from_base(self.rope_theta * growth)


class Llama3Rope(Rope, kw_only=True, frozen=True):
    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive

    def __post_init__(self) -> None:
        if self.high_freq_factor < self.low_freq_factor:
            raise ValueError("high_freq_factor is below low_freq_factor")

    def frequencies(self) -> Tensor:
        turns = super().frequencies() * self.original_max_position_embeddings / math.tau
        band = self.high_freq_factor - self.low_freq_factor
        return self._blend(self.factor, (self.high_freq_factor - turns) / band)


class StretchedRope(Rope, kw_only=True, frozen=True):
    """A scaling that also sharpens attention, to make up for the longer context."""

    factor: Positive | None = None
    attention_factor: Positive | None = None

    @property
    def stretch(self) -> float:
        return self.factor or self.max_position_embeddings / self.original_max_position_embeddings


class YarnRope(StretchedRope, kw_only=True, frozen=True):
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    truncate: bool = True

    def frequencies(self) -> Tensor:
        first, last = self._pair_that_turns(self.beta_fast), self._pair_that_turns(self.beta_slow)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, self.head_dim - 1)
        pairs = torch.arange(self.head_dim // 2, dtype=torch.float32)
        return self._blend(self.stretch, (pairs - first) / (last - first or 0.001))

    def scale(self) -> float:
        if self.attention_factor:
            return self.attention_factor
        gain = 0.1 * math.log(max(self.stretch, 1))
        if self.mscale and self.mscale_all_dim:
            return (1 + gain * self.mscale) / (1 + gain * self.mscale_all_dim)
        return 1 + gain

    def sharpening(self) -> float:
        return (1 + 0.1 * math.log(max(self.stretch, 1)) * self.mscale_all_dim) ** 2

    def _pair_that_turns(self, times: float) -> float:
        """The index of the pair that turns so many times over the original context."""
        slowness = self.original_max_position_embeddings / (times * math.tau)
        return self.head_dim / 2 * math.log(slowness, self.rope_theta)


class LongRope(StretchedRope, kw_only=True, frozen=True):
    short_factor: list[Positive]
    long_factor: list[Positive]

    def __post_init__(self) -> None:
        if not len(self.short_factor) == len(self.long_factor) == self.head_dim // 2:
            raise ValueError(f"short_factor and long_factor need {self.head_dim // 2} values each")

    def frequencies(self) -> Tensor:
        long = self.context_length > self.original_max_position_embeddings
        factors = torch.tensor(self.long_factor if long else self.short_factor, dtype=torch.float32)
        return super().frequencies() / factors

    def scale(self) -> float:
        gain = math.log(max(self.stretch, 1), self.original_max_position_embeddings)
        return self.attention_factor or math.sqrt(1 + gain)


ROPE_TYPES: dict[str, type[Rope]] = {
    "default": Rope,
    "linear": LinearRope,
    "dynamic": DynamicRope,
    "llama3": Llama3Rope,
    "yarn": YarnRope,
    "longrope": LongRope,
}


def build_rotary(context: ModelContext, config: DecoderConfig) -> Rotary:
    rope = parse_rope(context, config)
    return Rotary(context, rope.frequencies(), rope.scale())


def parse_rope(context: ModelContext, config: DecoderConfig) -> Rope:
    key = "rope_scaling" if config.rope_scaling else "rope_parameters"
    values = _gather(config) | {"context_length": context.context_length}
    kind = str(values.get("rope_type", values.get("type", "default")))
    kind = config.rope_aliases.get(kind, kind)
    if kind not in ROPE_TYPES:
        raise ConfigurationError(
            f"The model's {key} has the rope_type {kind!r}. Supported: {', '.join(ROPE_TYPES)}."
        )
    if any(isinstance(value, dict) for value in values.values()):
        raise ConfigurationError(f"The model's {key} differ by layer type, which is not supported.")
    width = _rotated_width(config, values.get("partial_rotary_factor", 1))
    rope = parse(values | {"head_dim": width}, ROPE_TYPES[kind], key)
    if config.rope_theta not in (None, rope.rope_theta):
        logger.warning("rope_theta has no effect: %s sets it to %s.", key, rope.rope_theta)
    return rope


def _rotated_width(config: DecoderConfig, share: object) -> int:
    if share == 1:
        return config.head_size
    if not config.may_rotate_partly:
        raise ConfigurationError(
            "partial_rotary_factor is set, but this model rotates whole heads."
        )
    width = int(config.head_size * share) if isinstance(share, float) and 0 < share < 1 else 0
    if width < 4 or width % 2:
        raise ConfigurationError(
            f"partial_rotary_factor is {share!r}, but must leave two or more whole pairs of a head."
        )
    return width


def _gather(config: DecoderConfig) -> dict[str, Any]:
    """Both spellings as one mapping, with the precedence that transformers gives them."""
    parameters = config.rope_parameters or {}
    weakest_first = [
        ("rope_theta", config.default_rope_theta),
        # A `rope_scaling` laid over `rope_parameters` replaces the scaling, and nothing else.
        ("rope_theta", parameters.get("rope_theta")),
        ("rope_theta", config.rope_theta),
        ("partial_rotary_factor", config.partial_rotary_factor),
        ("partial_rotary_factor", parameters.get("partial_rotary_factor")),
        ("original_max_position_embeddings", config.max_position_embeddings),
        *(config.rope_scaling or parameters).items(),
        ("original_max_position_embeddings", config.original_max_position_embeddings),
        ("max_position_embeddings", config.max_position_embeddings),
    ]
    return {key: value for key, value in weakest_first if value is not None}
