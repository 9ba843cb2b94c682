"""The pre-norm decoder that all the architectures share."""

from dataclasses import dataclass

from torch import Tensor

from graftwork.api import AttentionSpec, Batch, Model, ModelContext
from graftwork.layers import (
    AttentionInput,
    Embedding,
    GatedProjection,
    Linear,
    LogitsHead,
    ResidualProjection,
    RMSNorm,
    Rotary,
)
from graftwork_models_standard.config import ACTIVATIONS, DecoderConfig
from graftwork_models_standard.rope import build_rotary


@dataclass(frozen=True, kw_only=True)
class Extras:
    """The weights that only some architectures have."""

    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False


class SelfAttention:
    def __init__(
        self,
        context: ModelContext,
        config: DecoderConfig,
        extras: Extras,
        layer: str,
        spec: AttentionSpec,
        rotary: Rotary,
    ) -> None:
        prefix, size, eps = f"{layer}.self_attn", config.hidden_size, config.rms_norm_eps
        q_size, kv_size = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        qkv = {f"{prefix}.q_proj": q_size, f"{prefix}.k_proj": kv_size, f"{prefix}.v_proj": kv_size}
        query_norm, key_norm = (
            RMSNorm(context, f"{prefix}.{name}", spec.head_dim, eps) if extras.head_norms else None
            for name in ("q_norm", "k_norm")
        )
        self.input = AttentionInput(
            context,
            spec,
            norm=RMSNorm(context, f"{layer}.input_layernorm", size, eps),
            qkv=Linear(context, size, qkv, bias=extras.qkv_bias),
            rotary=rotary,
            query_norm=query_norm,
            key_norm=key_norm,
        )
        self.output = ResidualProjection(
            context, Linear(context, q_size, {f"{prefix}.o_proj": size}, bias=extras.output_bias)
        )

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        attended = batch.attend(self.input.layer, self.input.run(hidden, batch))
        return self.output.run(attended.flatten(1), hidden)


class FeedForward:
    def __init__(
        self, context: ModelContext, config: DecoderConfig, extras: Extras, layer: str
    ) -> None:
        size, inner = config.hidden_size, config.intermediate_size
        gate_up = {f"{layer}.mlp.gate_proj": inner, f"{layer}.mlp.up_proj": inner}
        self.gate = GatedProjection(
            context,
            norm=RMSNorm(context, f"{layer}.post_attention_layernorm", size, config.rms_norm_eps),
            gate_up=Linear(context, size, gate_up, bias=extras.mlp_bias),
            activation=ACTIVATIONS[config.hidden_act],
        )
        self.down = ResidualProjection(
            context, Linear(context, inner, {f"{layer}.mlp.down_proj": size}, bias=extras.mlp_bias)
        )

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.down.run(self.gate.run(hidden), hidden)


class Decoder(Model):
    def __init__(self, context: ModelContext, config: DecoderConfig, extras: Extras) -> None:
        super().__init__(context)
        size = config.hidden_size
        rotary = build_rotary(context, config)
        self.embedding = Embedding(context, "model.embed_tokens", size)
        self.layers: list[tuple[SelfAttention, FeedForward]] = []
        for index, window in enumerate(config.windows()):
            # A window that no request can outgrow is full attention, which backends serve faster.
            spec = config.attention(window if window and window < context.context_length else None)
            layer = f"model.layers.{index}"
            attention = SelfAttention(context, config, extras, layer, spec, rotary)
            self.layers.append((attention, FeedForward(context, config, extras, layer)))
        self.norm = RMSNorm(context, "model.norm", size, config.rms_norm_eps)
        tied_to = self.embedding if config.tie_word_embeddings else None
        self.head = LogitsHead(context, "lm_head", size, tied_to=tied_to)

    def weight_name(self, stored_name: str) -> str | None:
        if stored_name.endswith("rotary_emb.inv_freq"):
            return None
        if stored_name == "lm_head.weight" and stored_name not in self.context.weights:
            return None
        # A base model, saved without its head, lacks the prefix.
        prefixed = f"model.{stored_name}"
        return prefixed if prefixed in self.context.weights else stored_name

    def forward(self, batch: Batch) -> Tensor:
        hidden = self.embedding(batch.token_ids)
        for attention, feed_forward in self.layers:
            hidden = feed_forward(attention(hidden, batch))
        return self.norm(hidden)

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        self.head(hidden, out)
