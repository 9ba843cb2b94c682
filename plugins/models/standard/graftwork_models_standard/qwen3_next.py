"""Qwen3-Next and the text decoders of Qwen3.5: mostly recurrent layers, and some that attend."""

from collections.abc import Callable
from typing import Annotated, ClassVar, Literal

import msgspec
import torch
from torch import Tensor

from graftwork.api import Batch, ModelContext
from graftwork.layers import Linear, ResidualProjection, RMSNorm
from graftwork_models_standard.config import Count, parse, text_values
from graftwork_models_standard.decoder import Extras
from graftwork_models_standard.delta_net import DeltaNet, DeltaShape, InterleavedDeltaNet
from graftwork_models_standard.qwen3_moe import Qwen3MoeConfig, QwenWithExperts


class Qwen3NextConfig(Qwen3MoeConfig, kw_only=True, frozen=True):
    may_rotate_partly = True

    intermediate_size: Count = 5632
    num_hidden_layers: Count = 48
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 2
    head_dim: Count | None = 256
    partial_rotary_factor: float | None = 0.25
    attn_output_gate: bool = True
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None
    full_attention_interval: Count = 4
    linear_conv_kernel_dim: Count = 4
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    num_experts: Annotated[int, msgspec.Meta(ge=0)] = 512
    num_experts_per_tok: Count = 10
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: Count = 512
    norm_topk_prob: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.activation != "silu":
            raise ValueError(f"hidden_act is {self.hidden_act!r}, but recurrent layers need silu")
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads is not a multiple of linear_num_key_heads")
        if self.linear_conv_kernel_dim < 2:
            raise ValueError("linear_conv_kernel_dim is less than 2")
        if not self.attn_output_gate:
            raise ValueError("attn_output_gate is false, but attention is always gated")

    def windows(self) -> list[int | None]:
        return [None] * (len(self.layer_types) if self.layer_types else self.num_hidden_layers)

    def is_recurrent(self, index: int) -> bool:
        if self.layer_types:
            return self.layer_types[index] == "linear_attention"
        return (index + 1) % self.full_attention_interval != 0

    def delta_shape(self) -> DeltaShape:
        return DeltaShape(
            hidden=self.hidden_size,
            key_heads=self.linear_num_key_heads,
            heads=self.linear_num_value_heads,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            taps=self.linear_conv_kernel_dim,
        )


class Qwen3_5Config(Qwen3NextConfig, kw_only=True, frozen=True):
    hidden_size: Count = 4096
    intermediate_size: Count = 12288
    num_hidden_layers: Count = 32
    num_key_value_heads: Count | None = 4

    @property
    def experts(self) -> int:
        return 0


class Qwen3_5MoeConfig(Qwen3NextConfig, kw_only=True, frozen=True):
    num_hidden_layers: Count = 40
    num_experts: Count = 256
    num_experts_per_tok: Count = 8


class GatedAttention:
    """Each head's query is followed by a gate for that head's result."""

    def __init__(self, model: "Qwen3Next", layer: str, norm: RMSNorm) -> None:
        context, config, prefix = model.context, model.config, f"{layer}.self_attn"
        self._kernels = context.kernels
        self.spec = spec = model.heads.local(config.attention(None))
        sizes = model.qkv_sizes(prefix, spec)
        sizes[f"{prefix}.q_proj"] *= 2
        self.norm = norm
        self.qkv = Linear(context, config.hidden_size, sizes, bias=config.attention_bias)
        self.query_norm = model.rms_norm(f"{prefix}.q_norm", spec.head_dim)
        self.key_norm = model.rms_norm(f"{prefix}.k_norm", spec.head_dim)
        self.rotary = model.rotary
        self.output = ResidualProjection(context, model.attention_output(layer))
        self.layer = len(context.attention_layers)
        context.attention_layers.append(spec)

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        spec, layer = self.spec, self.layer
        heads = torch.unflatten(self.qkv(self.norm(hidden)), 1, (-1, spec.head_dim))
        pairs, keys, values = heads.split_with_sizes(
            [2 * spec.num_heads, spec.num_kv_heads, spec.num_kv_heads], dim=1
        )
        keys = self.rotary(self.key_norm(keys), batch.positions)
        self._kernels.write_kv(keys, values, batch.kv[layer], batch.slots[layer])
        queries = self.rotary(self.query_norm(pairs[:, 0::2]), batch.positions)
        gated = pairs[:, 1::2].sigmoid().mul_(batch.attend(layer, queries))
        return self.output.run(gated.flatten(1), hidden)


class Qwen3Next(QwenWithExperts[Qwen3NextConfig]):
    config_class: ClassVar[type[Qwen3NextConfig]] = Qwen3NextConfig
    delta_net: ClassVar[type[DeltaNet]] = InterleavedDeltaNet

    def __init__(self, context: ModelContext) -> None:
        config = parse(text_values(context.config.values), self.config_class)
        super().__init__(context, config, Extras(output_bias=config.attention_bias))

    def weight_name(self, stored_name: str) -> str | None:
        if stored_name.removeprefix("model.").startswith(("mtp.", "visual.")):
            return None
        return super().weight_name(stored_name)

    def attention(self, index: int, layer: str) -> Callable[[Tensor, Batch], Tensor]:
        config = self.config
        norm = self.rms_norm(f"{layer}.input_layernorm", config.hidden_size)
        if config.is_recurrent(index):
            return self.delta_net(self.context, f"{layer}.linear_attn", config.delta_shape(), norm)
        return GatedAttention(self, layer, norm)

    def feed_forward(self, index: int, layer: str) -> Callable[[Tensor], Tensor]:
        context, config = self.context, self.config
        if config.is_dense(index):
            return super().feed_forward(index, layer)
        routed, prefix = self.routed_experts(layer), f"{layer}.mlp.shared_expert"
        gate, down = self.mlp(prefix, routed.norm, config.shared_expert_intermediate_size)
        shared = ResidualProjection(context, down)
        share = Linear(
            context, config.hidden_size, {f"{prefix}_gate": 1}, plain=True, adaptable=True
        )

        def both(hidden: Tensor) -> Tensor:
            # First, since the routed experts overwrite `hidden`.
            gated = gate.run(hidden).mul_(share(routed.norm(hidden)).sigmoid_())
            return shared.run(gated, routed.run(hidden))

        return both

    def rms_norm(self, prefix: str, size: int) -> RMSNorm:
        return RMSNorm(self.context, prefix, size, self.config.rms_norm_eps, offset=1.0)


class Qwen3_5(Qwen3Next):
    """For text, the three axes of its multimodal RoPE have the same position, as in plain RoPE."""

    config_class: ClassVar[type[Qwen3NextConfig]] = Qwen3_5Config
    delta_net = DeltaNet
    renames = {"language_model.": ""}


class Qwen3_5Moe(Qwen3_5):
    config_class = Qwen3_5MoeConfig
