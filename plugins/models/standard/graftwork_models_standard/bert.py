"""BERT, RoBERTa and XLM-RoBERTa: attention in both directions, and a norm after each residual."""

from collections.abc import Callable
from typing import ClassVar, Literal

import msgspec
import torch
from torch import Tensor

from graftwork.api import Batch, Model, ModelContext, WholePrompts
from graftwork.layers import Embedding, LayerNorm, Linear, ResidualProjection, parameter
from graftwork_models_standard.config import Count, Positive, activation_named, parse
from graftwork_models_standard.ungated import UNGATED

_RENAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
_UNUSED = ("pooler.", "cls.", "lm_head.", "embeddings.position_ids", "embeddings.token_type_ids")


class BertConfig(msgspec.Struct, kw_only=True, frozen=True):
    hidden_size: Count = 768
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 12
    intermediate_size: Count = 3072
    hidden_act: str = "gelu"
    max_position_embeddings: Count = 512
    type_vocab_size: Count = 2
    layer_norm_eps: Positive = 1e-12
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: bool = False

    def __post_init__(self) -> None:
        activation_named(self.hidden_act, "hidden_act")
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size is not a multiple of num_attention_heads")
        if self.is_decoder:
            raise ValueError("is_decoder is set, but this family is run only as an encoder")


class Layer:
    def __init__(self, context: ModelContext, config: BertConfig, index: int) -> None:
        prefix, size, inner = f"encoder.layer.{index}", config.hidden_size, config.intermediate_size

        def output(name: str, inputs: int) -> tuple[ResidualProjection, LayerNorm]:
            linear = Linear(context, inputs, {f"{prefix}.{name}.dense": size}, bias=True)
            norm = LayerNorm(context, f"{prefix}.{name}.LayerNorm", size, config.layer_norm_eps)
            return ResidualProjection(context, linear), norm

        self.num_heads = config.num_attention_heads
        qkv = {f"{prefix}.attention.self.{name}": size for name in ("query", "key", "value")}
        self.qkv = Linear(context, size, qkv, bias=True)
        self.output, self.attention_norm = output("attention.output", size)
        self.up = Linear(context, size, {f"{prefix}.intermediate.dense": inner}, bias=True)
        self.activation = UNGATED[activation_named(config.hidden_act, "hidden_act")]
        self.down, self.norm = output("output", inner)

    def __call__(self, hidden: Tensor, prompts: WholePrompts) -> Tensor:
        attended = prompts.attend(torch.unflatten(self.qkv(hidden), 1, (3, self.num_heads, -1)))
        hidden = self.attention_norm(self.output.run(attended.flatten(1), hidden))
        return self.norm(self.down.run(self.activation(self.up(hidden)), hidden))


class Bert(Model):
    base_name: ClassVar[str] = "bert"
    head_names: ClassVar[tuple[str, str]] = "pooler.dense", "classifier"

    def __init__(self, context: ModelContext) -> None:
        super().__init__(context)
        config = parse(context.config.values, BertConfig)
        self.hidden_size = size = config.hidden_size

        def table(name: str, rows: int) -> Tensor:
            return parameter(context, f"embeddings.{name}_embeddings.weight", rows, size)

        self.words = Embedding(context, "embeddings.word_embeddings", size)
        self.places = table("position", config.max_position_embeddings)
        self.types = table("token_type", config.type_vocab_size)
        self.norm = LayerNorm(context, "embeddings.LayerNorm", size, config.layer_norm_eps)
        self.layers = [Layer(context, config, index) for index in range(config.num_hidden_layers)]

    def weight_name(self, stored_name: str) -> str | None:
        name = stored_name.removeprefix(f"{self.base_name}.")
        for theirs, ours in _RENAMES.items():
            name = name.replace(theirs, ours)
        return None if name.startswith(_UNUSED) and name not in self.context.weights else name

    def forward(self, batch: Batch) -> Tensor:
        assert batch.whole_prompts is not None
        # A tokenizer may mark a pair's second text although the model knows only one type.
        types = batch.whole_prompts.token_types.clamp(max=len(self.types) - 1)
        hidden = self.words(batch.token_ids) + self.types.index_select(0, types)
        hidden = self.norm(hidden + self.places.index_select(0, self.positions(batch)))
        for layer in self.layers:
            hidden = layer(hidden, batch.whole_prompts)
        return hidden

    def positions(self, batch: Batch) -> Tensor:
        return batch.positions

    def classifier(self, num_labels: int) -> Callable[[Tensor], Tensor]:
        size, (first, second) = self.hidden_size, self.head_names
        dense = Linear(self.context, size, {first: size}, bias=True, plain=True)
        output = Linear(self.context, size, {second: num_labels}, bias=True, plain=True)
        return lambda pooled: output(dense(pooled).tanh())

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        raise NotImplementedError("An encoder has no logits.")


class Roberta(Bert):
    base_name = "roberta"
    head_names = "classifier.dense", "classifier.out_proj"

    def positions(self, batch: Batch) -> Tensor:
        """They count from just past the padding token's id, and that token itself has none."""
        padding = self.context.config.values.get("pad_token_id", 1)
        counts = batch.token_ids != padding
        so_far = counts.cumsum(0)
        firsts = torch.arange(len(counts), device=counts.device) - batch.positions
        in_earlier_prompts = (so_far - counts.long()).index_select(0, firsts)
        positions: Tensor = (so_far - in_earlier_prompts) * counts + padding
        return positions
