"""gpt-oss: attention sinks, and experts with biases and a clamped gate."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from graftwork.api import AttentionSpec, Conversion, Experts, ModelContext, Routing
from graftwork.layers import (
    Linear,
    MixtureOfExperts,
    ResidualProjection,
    parameter,
    split_experts,
    stack_experts,
)
from graftwork_models_standard.config import (
    Count,
    DecoderConfig,
    LayerType,
    Positive,
    check_top_k,
    interleaved_layers,
    parse,
    windows_by_type,
)
from graftwork_models_standard.decoder import Decoder, Extras, SelfAttention

_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class GptOssConfig(DecoderConfig, kw_only=True, frozen=True):
    default_rope_theta = 150_000.0

    hidden_size: Count = 2880
    intermediate_size: Count = 2880
    num_hidden_layers: Count = 36
    num_attention_heads: Count = 64
    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 64
    max_position_embeddings: Count = 131072
    rms_norm_eps: Positive = 1e-5
    attention_bias: bool = True
    sliding_window: Count | None = 128
    layer_types: list[LayerType] | None = None
    num_local_experts: Count = 128
    num_experts_per_tok: Count = 4
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_top_k(self.num_experts_per_tok, self.num_local_experts)

    def windows(self) -> list[int | None]:
        kinds = self.layer_types or interleaved_layers(self.num_hidden_layers, 2)
        return windows_by_type(kinds, self.sliding_window)

    def attention(self, window: int | None) -> AttentionSpec:
        return replace(super().attention(window), sinks=True)


class GptOss(Decoder[GptOssConfig]):
    def __init__(self, context: ModelContext) -> None:
        values: dict[str, Any] = dict(context.config.values)
        if not values.get("rope_scaling") and not values.get("rope_parameters"):
            values["rope_parameters"] = _DEFAULT_ROPE
        config = parse(values, GptOssConfig)
        bias = config.attention_bias
        super().__init__(context, config, Extras(qkv_bias=bias, output_bias=bias))

    def attention(self, index: int, layer: str) -> SelfAttention:
        output = ResidualProjection(self.context, self.attention_output(layer))
        sinks = parameter(self.context, f"{layer}.self_attn.sinks", self.heads.queries)
        return SelfAttention(self.attention_input(index, layer), output, sinks)

    def feed_forward(self, index: int, layer: str) -> Callable[[Tensor], Tensor]:
        config = self.config
        outputs = {f"{layer}.mlp.router": config.num_local_experts}
        return MixtureOfExperts(
            self.context,
            norm=self.feed_forward_norm(layer),
            router=Linear(self.context, config.hidden_size, outputs, bias=True, plain=True),
            routing=Routing(top_k=config.num_experts_per_tok, renormalize=True),
            experts=self.experts(f"{layer}.mlp.experts"),
        ).run

    def experts(self, prefix: str) -> Experts:
        """They are stored transposed, with gate and up columns alternating."""
        context, config = self.context, self.config
        count, size, inner = config.num_local_experts, config.hidden_size, config.intermediate_size
        experts = stack_experts(
            context,
            prefix,
            count,
            size,
            inner,
            "clamped_silu",
            None,
            transposed=True,
            interleaved=True,
        )
        bias = f"{prefix}.gate_up_proj_bias"
        held, own = split_experts(context, count, inner)
        context.conversions[bias] = Conversion(
            (count, 2 * inner),
            [bias],
            lambda stored: [(own + own).take(_gates_first(held.take(stored, 0)), 1)],
        )
        return replace(
            experts,
            gate_up_bias=parameter(context, bias, held.size, 2 * own.size),
            down_bias=parameter(context, f"{prefix}.down_proj_bias", held, size),
            alpha=config.swiglu_alpha,
            limit=config.swiglu_limit,
        )


def _gates_first(stored: Tensor) -> Tensor:
    return torch.cat([stored[..., 0::2], stored[..., 1::2]], dim=-1)
