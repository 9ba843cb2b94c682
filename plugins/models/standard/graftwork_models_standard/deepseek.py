"""DeepSeek V2 and V3: latent attention, and routed experts beside shared ones."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Literal, TypeVar

import msgspec
import torch
from torch import Tensor

from graftwork.api import Batch, ModelContext, Routing
from graftwork.layers import (
    Heads,
    LatentAttention,
    Linear,
    MixtureOfExperts,
    ResidualProjection,
    RMSNorm,
    Share,
    parameter,
    split_heads,
    stack_experts,
)
from graftwork_models_standard.config import Count, DecoderConfig, Positive, check_top_k, parse
from graftwork_models_standard.decoder import Decoder, Extras
from graftwork_models_standard.rope import parse_rope

Size = Annotated[int, msgspec.Meta(ge=0)]
_LATENT_EPS = 1e-6
"""The norms of the two latents don't follow `rms_norm_eps`."""


class DeepseekConfig(DecoderConfig, kw_only=True, frozen=True):
    attention_bias: bool = False
    mlp_bias: bool = False
    q_lora_rank: Count | None = 1536
    kv_lora_rank: Count = 512
    qk_nope_head_dim: Count = 128
    qk_rope_head_dim: Count = 64
    v_head_dim: Count = 128
    rope_interleave: bool = True
    first_k_dense_replace: Size = 0
    moe_layer_freq: Literal[1] = 1
    moe_intermediate_size: Count = 1407
    n_routed_experts: Count = 64
    n_shared_experts: Size | None = 2
    num_experts_per_tok: Count
    n_group: Count | None = None
    topk_group: Count | None = None
    routed_scaling_factor: Positive = 1.0
    num_nextn_predict_layers: Size = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        groups, kept = self.groups
        if self.n_routed_experts % groups or kept > groups:
            raise ValueError("n_group must divide n_routed_experts, and be at least topk_group")
        check_top_k(self.num_experts_per_tok, self.n_routed_experts // groups * kept)

    @property
    def head_size(self) -> int:
        """The part of a head that is rotated."""
        return self.qk_rope_head_dim

    @property
    def attention_width(self) -> int:
        return self.v_head_dim

    @property
    def groups(self) -> tuple[int, int]:
        """How many groups the experts form, and from how many of them a token chooses."""
        return self.n_group or 1, self.topk_group or self.n_group or 1


class DeepseekV2Config(DeepseekConfig, kw_only=True, frozen=True):
    intermediate_size: Count = 11008
    max_position_embeddings: Count = 2048
    scoring_func: Literal["softmax"] = "softmax"
    topk_method: Literal["greedy", "group_limited_greedy"] = "greedy"
    norm_topk_prob: bool | None = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.norm_topk_prob:
            raise ValueError("norm_topk_prob is set, and implementations of V2 disagree about it")

    @property
    def groups(self) -> tuple[int, int]:
        return (1, 1) if self.topk_method == "greedy" else super().groups


class DeepseekV3Config(DeepseekConfig, kw_only=True, frozen=True):
    hidden_size: Count = 7168
    intermediate_size: Count = 18432
    num_hidden_layers: Count = 61
    num_attention_heads: Count = 128
    max_position_embeddings: Count = 4096
    first_k_dense_replace: Size = 3
    moe_intermediate_size: Count = 2048
    n_routed_experts: Count = 256
    n_shared_experts: Size | None = 1
    num_experts_per_tok: Count = 8
    n_group: Count | None = 8
    topk_group: Count | None = 4
    routed_scaling_factor: Positive = 2.5
    num_nextn_predict_layers: Size = 1
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    norm_topk_prob: bool | None = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.n_routed_experts < 2 * self.groups[0]:
            raise ValueError("n_group leaves fewer than two experts in a group")


Config = TypeVar("Config", bound=DeepseekConfig)


class Deepseek(Decoder[Config]):
    def __init__(self, context: ModelContext, config: Config) -> None:
        self.sharpening = parse_rope(context, config).sharpening()
        extras = Extras(output_bias=config.attention_bias, mlp_bias=config.mlp_bias)
        super().__init__(context, config, extras)

    def weight_name(self, stored_name: str) -> str | None:
        # The layers that predict further tokens follow the model's own.
        if match := re.match(r"model\.layers\.(\d{1,9})\.", stored_name):
            beyond = int(match[1]) - self.config.num_hidden_layers
            if 0 <= beyond < self.config.num_nextn_predict_layers:
                return None
        return super().weight_name(stored_name)

    @cached_property
    def heads(self) -> Heads:
        """Every rank holds the one latent."""
        return split_heads(self.context, self.config.num_attention_heads, 1)

    def attention(self, index: int, layer: str) -> Callable[[Tensor, Batch], Tensor]:
        context, config, prefix = self.context, self.config, f"{layer}.self_attn"
        size, heads, rank = config.hidden_size, self.heads.queries, config.kv_lora_rank
        plain, rotated = config.qk_nope_head_dim, config.qk_rope_head_dim
        bias = config.attention_bias

        def linear(name: str, inputs: int, outputs: int | Share, bias: bool = False) -> Linear:
            return Linear(context, inputs, {f"{prefix}.{name}": outputs}, bias=bias)

        query: list[Linear | RMSNorm]
        if query_rank := config.q_lora_rank:
            query = [
                linear("q_a_proj", size, query_rank, bias),
                RMSNorm(context, f"{prefix}.q_a_layernorm", query_rank, _LATENT_EPS),
                linear("q_b_proj", query_rank, heads * (plain + rotated)),
            ]
        else:
            query = [linear("q_proj", size, heads * (plain + rotated))]
        expanded = {f"{prefix}.kv_b_proj": heads * (plain + config.v_head_dim)}
        attention = LatentAttention(
            context,
            num_heads=heads.size,
            value_dim=config.v_head_dim,
            scale=(plain + rotated) ** -0.5 * self.sharpening,
            norm=self.rms_norm(f"{layer}.input_layernorm", size),
            query=query,
            compress=linear("kv_a_proj_with_mqa", size, rank + rotated, bias),
            latent_norm=RMSNorm(context, f"{prefix}.kv_a_layernorm", rank, _LATENT_EPS),
            expand=Linear(context, rank, expanded, plain=True),
            rotary=self.rotary,
            interleaved=config.rope_interleave,
        )
        output = ResidualProjection(context, self.attention_output(layer))
        return lambda hidden, batch: output.run(attention.run(hidden, batch), hidden)

    def feed_forward(self, index: int, layer: str) -> Callable[[Tensor], Tensor]:
        context, config, prefix = self.context, self.config, f"{layer}.mlp"
        if index < config.first_k_dense_replace:
            return super().feed_forward(index, layer)
        norm, inner = self.feed_forward_norm(layer), config.moe_intermediate_size
        shape = config.n_routed_experts, config.hidden_size, inner
        routed = MixtureOfExperts(
            context,
            norm=norm,
            router=Linear(context, config.hidden_size, {f"{prefix}.gate": shape[0]}, plain=True),
            routing=self.routing(f"{prefix}.gate"),
            experts=stack_experts(context, f"{prefix}.experts", *shape, config.activation),
        )
        if not config.n_shared_experts:
            return routed.run
        gate, down = self.mlp(f"{prefix}.shared_experts", norm, inner * config.n_shared_experts)
        shared = ResidualProjection(context, down)

        def both(hidden: Tensor) -> Tensor:
            gated = gate.run(hidden)  # First, since the routed experts overwrite `hidden`.
            return shared.run(gated, routed.run(hidden))

        return both

    def routing(self, prefix: str) -> Routing:
        config = self.config
        return Routing(
            num_groups=config.groups[0],
            top_groups=config.groups[1],
            top_k=config.num_experts_per_tok,
            scale=config.routed_scaling_factor,
        )


class DeepseekV2(Deepseek[DeepseekV2Config]):
    def __init__(self, context: ModelContext) -> None:
        super().__init__(context, parse(context.config.values, DeepseekV2Config))


class DeepseekV3(Deepseek[DeepseekV3Config]):
    def __init__(self, context: ModelContext) -> None:
        super().__init__(context, parse(context.config.values, DeepseekV3Config))

    def routing(self, prefix: str) -> Routing:
        name, count = f"{prefix}.e_score_correction_bias", self.config.n_routed_experts
        return replace(
            super().routing(prefix),
            scoring="sigmoid",
            bias=parameter(self.context, name, count, dtype=torch.float32),
            group_best=2,
            renormalize=bool(self.config.norm_topk_prob),
        )
