"""A model: SmolLM3, which is a Llama with no position embedding in every fourth layer.

Layers allocate their weights under the checkpoint's names, and core loads them. Since the model is
made of blocks, it gets fused kernels, quantization and LoRA with no code for any of them.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from graftwork import layers
from graftwork.api import (
    AttentionSpec,
    Batch,
    Capability,
    ConfigurationError,
    Model,
    ModelContext,
    Provider,
    hookimpl,
)


@hookimpl
def graftwork_models() -> Iterator[Provider]:
    yield Provider(
        "smollm3",
        SmolLM3,
        summary="SmolLM3",
        handles=lambda architecture: architecture == "SmolLM3ForCausalLM",
        capabilities={Capability.QUANTIZATION, Capability.ADAPTERS},
    )


class SmolLM3(Model):
    def __init__(self, context: ModelContext) -> None:
        super().__init__(context)
        config = context.config.values
        size, heads = config["hidden_size"], config["num_attention_heads"]
        head_dim = config.get("head_dim") or size // heads
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        refuse_variants(config, rope)
        theta = rope.get("rope_theta") or config["rope_theta"]
        frequencies = theta ** -(torch.arange(0, head_dim, 2, device="cpu") / head_dim)
        # A rotation by zero is none, and lets those layers use the same fused block.
        rotary, still = layers.Rotary(context, frequencies), layers.Rotary(context, frequencies * 0)
        spec = AttentionSpec(
            num_heads=heads,
            num_kv_heads=config["num_key_value_heads"],
            head_dim=head_dim,
            scale=head_dim**-0.5,
        )
        self.embedding = layers.Embedding(context, "model.embed_tokens", size)
        self.layers = [
            Layer(context, f"model.layers.{index}", spec, rotary if rotates else still)
            # Despite its name, the list has a one for each layer that does use RoPE.
            for index, rotates in enumerate(config["no_rope_layers"][: config["num_hidden_layers"]])
        ]
        self.norm = layers.RMSNorm(context, "model.norm", size, config["rms_norm_eps"])
        tied_to = self.embedding if config.get("tie_word_embeddings", True) else None
        self.head = layers.LogitsHead(context, "lm_head", size, tied_to=tied_to)

    def forward(self, batch: Batch) -> Tensor:
        hidden = self.embedding(batch.token_ids)
        for layer in self.layers:
            hidden = layer(hidden, batch)
        return self.norm(hidden)

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        self.head(hidden, out)


class Layer:
    def __init__(
        self, context: ModelContext, prefix: str, spec: AttentionSpec, rotary: layers.Rotary
    ) -> None:
        config = context.config.values
        size, inner = config["hidden_size"], config["intermediate_size"]
        width, kv_width = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim

        def norm(name: str) -> layers.RMSNorm:
            return layers.RMSNorm(context, f"{prefix}.{name}", size, config["rms_norm_eps"])

        def linear(part: str, inputs: int, **outputs: int) -> layers.Linear:
            stacked = {f"{prefix}.{part}.{name}_proj": rows for name, rows in outputs.items()}
            return layers.Linear(context, inputs, stacked)

        qkv = linear("self_attn", size, q=width, k=kv_width, v=kv_width)
        self.input = layers.AttentionInput(
            context, spec, norm=norm("input_layernorm"), qkv=qkv, rotary=rotary
        )
        self.output = layers.ResidualProjection(context, linear("self_attn", width, o=size))
        gate_up = linear("mlp", size, gate=inner, up=inner)
        self.gate = layers.GatedProjection(
            context, norm=norm("post_attention_layernorm"), gate_up=gate_up, activation="silu"
        )
        self.down = layers.ResidualProjection(context, linear("mlp", inner, down=size))

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        attended = batch.attend(self.input.layer, self.input.run(hidden, batch))
        hidden = self.output.run(attended.flatten(1), hidden)
        return self.down.run(self.gate.run(hidden), hidden)


def refuse_variants(config: Mapping[str, Any], rope: Mapping[str, Any]) -> None:
    """Ignoring one of these would give wrong output and no error."""
    scaling = rope.get("rope_type", rope.get("type", "default"))
    if scaling != "default" or config.get("use_sliding_window") or config["hidden_act"] != "silu":
        raise ConfigurationError(
            "smollm3 has no RoPE scaling, sliding window or activation other than silu. "
            "Set model_impl=transformers."
        )
