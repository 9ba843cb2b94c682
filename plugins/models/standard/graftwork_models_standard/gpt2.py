"""GPT-2: learned positions, LayerNorm, and a feed-forward network without a gate."""

from collections.abc import Callable

import msgspec
import torch
from torch import Tensor

from graftwork.api import AttentionSpec, Batch, ConfigurationError, Model, ModelContext
from graftwork.layers import (
    Embedding,
    LayerNorm,
    Linear,
    LogitsHead,
    ResidualProjection,
    Share,
    parameter,
    split,
    split_heads,
    split_layers,
)
from graftwork_models_standard.config import Count, Positive, activation_named, parse
from graftwork_models_standard.ungated import UNGATED


class GPT2Config(msgspec.Struct, kw_only=True, frozen=True):
    n_positions: Count = 1024
    n_embd: Count = 768
    n_layer: Count = 12
    n_head: Count = 12
    n_inner: Count | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: Positive = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    add_cross_attention: bool = False
    tie_word_embeddings: bool = True

    def __post_init__(self) -> None:
        _ = self.activation
        if self.n_embd % self.n_head:
            raise ValueError("n_embd is not a multiple of n_head")
        if self.add_cross_attention:
            raise ValueError("add_cross_attention is set, but only self-attention is supported")

    @property
    def activation(self) -> str:
        return activation_named(self.activation_function, "activation_function")

    def attention(self, index: int) -> AttentionSpec:
        heads, size = self.n_head, self.n_embd // self.n_head
        scale = size**-0.5 if self.scale_attn_weights else 1.0
        if self.scale_attn_by_inverse_layer_idx:
            scale /= index + 1
        return AttentionSpec(num_heads=heads, num_kv_heads=heads, head_dim=size, scale=scale)


class Layer:
    def __init__(self, context: ModelContext, config: GPT2Config, index: int) -> None:
        prefix, size = f"transformer.h.{index}", config.n_embd
        inner = split(context, config.n_inner or 4 * size, "n_inner")
        eps = config.layer_norm_epsilon
        heads = split_heads(context, config.n_head, config.n_head)
        width = heads.queries * (size // config.n_head)

        def linear(name: str, inputs: int | Share, outputs: int | Share) -> Linear:
            return Linear(
                context, inputs, {f"{prefix}.{name}": outputs}, bias=True, transposed=True
            )

        self.index, self.kernels = len(context.attention_layers), context.kernels
        self.spec = heads.local(config.attention(index))
        context.attention_layers.append(self.spec)
        self.attention_norm = LayerNorm(context, f"{prefix}.ln_1", size, eps)
        self.qkv = linear("attn.c_attn", size, width + width + width)
        self.output = ResidualProjection(context, linear("attn.c_proj", width, size))
        self.mlp_norm = LayerNorm(context, f"{prefix}.ln_2", size, eps)
        self.up = linear("mlp.c_fc", size, inner)
        self.activation = UNGATED[config.activation]
        self.down = ResidualProjection(context, linear("mlp.c_proj", inner, size))

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        projected = self.qkv(self.attention_norm(hidden))
        heads = torch.unflatten(projected, 1, (3, self.spec.num_heads, -1))
        queries, keys, values = heads.unbind(1)
        self.kernels.write_kv(keys, values, batch.kv[self.index], batch.slots[self.index])
        hidden = self.output.run(batch.attend(self.index, queries.contiguous()).flatten(1), hidden)
        return self.down.run(self.activation(self.up(self.mlp_norm(hidden))), hidden)


class GPT2(Model):
    def __init__(self, context: ModelContext) -> None:
        super().__init__(context)
        config = parse(context.config.values, GPT2Config)
        if context.context_length > config.n_positions:
            raise ConfigurationError(
                f"The model has learned only n_positions={config.n_positions} positions. Set "
                "context_length to no more than that."
            )
        self.hidden_size = size = config.n_embd
        stage, is_tied = context.stage, config.tie_word_embeddings
        if stage.is_first or (stage.is_last and is_tied):
            self.embedding = Embedding(context, "transformer.wte", size)
        else:
            context.elsewhere.add("transformer.wte")
        if stage.is_first:
            self.positions = parameter(context, "transformer.wpe.weight", config.n_positions, size)
        else:
            context.elsewhere.add("transformer.wpe")
        own = split_layers(context, "transformer.h", config.n_layer)
        self.layers = [Layer(context, config, index) for index in own]
        if stage.is_last:
            self.norm = LayerNorm(context, "transformer.ln_f", size, config.layer_norm_epsilon)
            tied_to = self.embedding if is_tied else None
            self.head = LogitsHead(context, "lm_head", size, tied_to=tied_to)
        else:
            context.elsewhere.update(("transformer.ln_f", "lm_head"))

    def weight_name(self, stored_name: str) -> str | None:
        if stored_name.endswith((".attn.bias", ".attn.masked_bias")):
            return None  # Causal masks, which older checkpoints hold.
        if stored_name in ("lm_head.weight", "score.weight"):
            return stored_name if self.context.conversion(stored_name) else None
        return f"transformer.{stored_name.removeprefix('transformer.')}"

    def forward(self, batch: Batch) -> Tensor:
        if (hidden := batch.carried) is None:
            positions = self.positions.index_select(0, batch.positions)
            hidden = self.embedding(batch.token_ids) + positions
        for layer in self.layers:
            hidden = layer(hidden, batch)
        return self.norm(hidden) if self.context.stage.is_last else hidden

    def classifier(self, num_labels: int) -> Callable[[Tensor], Tensor]:
        return Linear(self.context, self.hidden_size, {"score": num_labels}, plain=True)

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        self.head(hidden, out)
