"""Gemma 2, and the language model of Gemma 3."""

from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, TypeVar

import msgspec
import torch
from torch import Tensor

from graftwork.api import AttentionSpec, ModelContext
from graftwork.layers import NormedResidualProjection, RMSNorm, Rotary
from graftwork_models_standard.config import (
    Count,
    DecoderConfig,
    LayerType,
    Positive,
    activation_named,
    interleaved_layers,
    parse,
    text_values,
    windows_by_type,
)
from graftwork_models_standard.decoder import Decoder, Extras, FeedForward, SelfAttention
from graftwork_models_standard.rope import build_rotary


class Gemma2Config(DecoderConfig, kw_only=True, frozen=True):
    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: Count = 26
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    hidden_activation: str = "gelu_pytorch_tanh"
    max_position_embeddings: Count = 8192
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    query_pre_attn_scalar: Positive = 256
    sliding_window: Count | None = 4096
    layer_types: list[LayerType] | None = None
    final_logit_softcapping: Positive | None = 30.0
    attn_logit_softcapping: Positive | None = 50.0
    use_bidirectional_attention: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.use_bidirectional_attention:
            raise ValueError("use_bidirectional_attention is set, but attention must be causal")

    @property
    def activation(self) -> str:
        return activation_named(self.hidden_activation, "hidden_activation")

    def kinds(self) -> list[LayerType]:
        return self.layer_types or interleaved_layers(self.num_hidden_layers, 2)

    def windows(self) -> list[int | None]:
        return windows_by_type(self.kinds(), self.sliding_window)

    def attention(self, window: int | None) -> AttentionSpec:
        scale = self.query_pre_attn_scalar**-0.5
        return replace(super().attention(window), scale=scale, softcap=self.attn_logit_softcapping)


class Gemma3Config(Gemma2Config, kw_only=True, frozen=True):
    default_rope_theta = 1e6

    max_position_embeddings: Count = 131072
    sliding_window_pattern: Count = 6
    rope_local_base_freq: Positive = 10_000.0
    rope_parameters: dict[LayerType, dict[str, Any] | None] | None = None  # type: ignore[assignment]
    final_logit_softcapping: Positive | None = None
    attn_logit_softcapping: Literal[None] = None

    def kinds(self) -> list[LayerType]:
        period = self.sliding_window_pattern
        return self.layer_types or interleaved_layers(self.num_hidden_layers, period)

    def with_rope_of(self, kind: LayerType) -> DecoderConfig:
        """`rope_theta` and `rope_scaling` are those of the full layers alone."""
        own = (self.rope_parameters or {}).get(kind) or {}
        if kind == "full_attention":
            return msgspec.structs.replace(self, rope_parameters=own)
        own = {"rope_theta": self.rope_local_base_freq} | own
        return msgspec.structs.replace(
            self, rope_parameters=own, rope_theta=None, rope_scaling=None
        )


Config = TypeVar("Config", bound=Gemma2Config)


class Gemma(Decoder[Config]):
    """Each sublayer has a norm after it as well as before."""

    def __init__(self, context: ModelContext, config: Config, *, head_norms: bool) -> None:
        bias = config.attention_bias
        extras = Extras(qkv_bias=bias, output_bias=bias, head_norms=head_norms)
        super().__init__(context, config, extras)
        # Rounded to the model's dtype, as it was in training.
        self.scale = torch.full(
            (), config.hidden_size**0.5, dtype=context.dtype, device=context.device
        )

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.embedding(token_ids).mul_(self.scale)

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        self.head(hidden, out)
        if cap := self.config.final_logit_softcapping:
            out.div_(cap).tanh_().mul_(cap)

    def attention(self, index: int, layer: str) -> SelfAttention:
        after = self.rms_norm(f"{layer}.post_attention_layernorm", self.config.hidden_size)
        output = NormedResidualProjection(self.context, self.attention_output(layer), after)
        return SelfAttention(self.attention_input(index, layer), output)

    def feed_forward(self, index: int, layer: str) -> FeedForward:
        before = self.rms_norm(f"{layer}.pre_feedforward_layernorm", self.config.hidden_size)
        after = self.rms_norm(f"{layer}.post_feedforward_layernorm", self.config.hidden_size)
        gate, down = self.mlp(f"{layer}.mlp", before, self.config.intermediate_size)
        return FeedForward(gate, NormedResidualProjection(self.context, down, after))

    def rms_norm(self, prefix: str, size: int) -> RMSNorm:
        return RMSNorm(self.context, prefix, size, self.config.rms_norm_eps, offset=1.0)


class Gemma2(Gemma[Gemma2Config]):
    def __init__(self, context: ModelContext) -> None:
        super().__init__(context, parse(context.config.values, Gemma2Config), head_norms=False)


class Gemma3(Gemma[Gemma3Config]):
    renames = {"model.language_model.": "model.", "language_model.": ""}

    def __init__(self, context: ModelContext) -> None:
        values = text_values(context.config.values)
        super().__init__(context, parse(values, Gemma3Config), head_norms=True)

    def weight_name(self, stored_name: str) -> str | None:
        if stored_name.removeprefix("model.").startswith(
            ("vision_tower.", "multi_modal_projector.")
        ):
            return None
        return super().weight_name(stored_name)

    def rotary_of(self, index: int) -> Rotary:
        return self.rotaries[self.config.kinds()[index]]

    @cached_property
    def rotaries(self) -> dict[LayerType, Rotary]:
        kinds = set(self.config.kinds())
        return {kind: build_rotary(self.context, self.config.with_rope_of(kind)) for kind in kinds}
