"""The pre-norm decoder that most architectures share. They override the parts that differ."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Generic, TypeVar

from torch import Tensor

from graftwork.api import AttentionSpec, Batch, Model, ModelContext
from graftwork.layers import (
    AttentionInput,
    Block,
    Embedding,
    GatedProjection,
    Heads,
    Linear,
    LogitsHead,
    ResidualProjection,
    RMSNorm,
    Rotary,
    Share,
    split,
    split_heads,
    split_layers,
)
from graftwork_models_standard.config import DecoderConfig
from graftwork_models_standard.rope import build_rotary

Config = TypeVar("Config", bound=DecoderConfig)


@dataclass(frozen=True, kw_only=True)
class Extras:
    """The weights that only some architectures have."""

    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False


@dataclass(frozen=True)
class SelfAttention:
    input: AttentionInput
    output: Block
    sinks: Tensor | None = None

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        attended = batch.attend(self.input.layer, self.input.run(hidden, batch), self.sinks)
        return self.output.run(attended.flatten(1), hidden)


@dataclass(frozen=True)
class FeedForward:
    gate: GatedProjection
    down: Block

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.down.run(self.gate.run(hidden), hidden)


class Decoder(Model, Generic[Config]):
    """In its methods, `layer` is the prefix of the weights of layer number `index`."""

    renames: ClassVar[Mapping[str, str]] = {}
    """Parts of tensors' names in other layouts, and what each is called here."""

    def __init__(self, context: ModelContext, config: Config, extras: Extras) -> None:
        super().__init__(context)
        self.config = config
        self.extras = extras
        self.hidden_size = config.hidden_size
        stage, is_tied = context.stage, config.tie_word_embeddings
        if stage.is_first or (stage.is_last and is_tied) or context.lends_vocabulary:
            self.embedding = Embedding(context, "model.embed_tokens", config.hidden_size)
        else:
            context.elsewhere.add("model.embed_tokens")
        own = split_layers(context, "model.layers", config.num_hidden_layers)
        layers = ((index, f"model.layers.{index}") for index in own)
        self.layers = [(self.attention(*layer), self.feed_forward(*layer)) for layer in layers]
        self._first_layer = own.start
        self.num_tappable = config.num_hidden_layers + 1  # The final norm counts as a layer.
        if stage.is_last:
            self.norm = self.rms_norm("model.norm", config.hidden_size)
            tied_to = self.embedding if is_tied else None
            self.head = LogitsHead(context, "lm_head", config.hidden_size, tied_to=tied_to)
        else:
            context.elsewhere.update(("model.norm", "lm_head"))

    def weight_name(self, stored_name: str) -> str | None:
        name, context = stored_name, self.context
        for theirs, ours in self.renames.items():
            name = name.replace(theirs, ours)
        if name.endswith("rotary_emb.inv_freq"):
            return None
        is_head = name.startswith("lm_head.") and name != "lm_head.bias"  # Plain or packed.
        if is_head and not any(key.startswith("lm_head.") for key in context.weights):
            return None
        # A base model, saved without its head, lacks the prefix.
        prefixed = f"model.{name}"
        is_known = context.conversion(prefixed) or context.is_elsewhere(prefixed)
        return prefixed if name.startswith("layers.") or is_known else name

    def forward(self, batch: Batch) -> Tensor:
        hidden = self.embed(batch.token_ids) if batch.carried is None else batch.carried
        if batch.images:
            hidden = batch.images.over(hidden)
        for index, (attention, feed_forward) in enumerate(self.layers, self._first_layer):
            if batch.tap:
                batch.tap(index, hidden)
            hidden = attention(hidden, batch)
            if batch.wanted is not None and index == self.config.num_hidden_layers - 1:
                final = self.norm(feed_forward(hidden.index_select(0, batch.wanted)))
                return hidden.index_copy_(0, batch.wanted, final)
            hidden = feed_forward(hidden)
        if not self.context.stage.is_last:
            return hidden
        if batch.tap:
            batch.tap(self.config.num_hidden_layers, hidden)
        return self.norm(hidden)

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.embedding(token_ids)

    def classifier(self, num_labels: int) -> Callable[[Tensor], Tensor]:
        return Linear(self.context, self.hidden_size, {"score": num_labels}, plain=True)

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        self.head(hidden, out)

    def attention(self, index: int, layer: str) -> Callable[[Tensor, Batch], Tensor]:
        output = ResidualProjection(self.context, self.attention_output(layer))
        return SelfAttention(self.attention_input(index, layer), output)

    def attention_input(self, index: int, layer: str) -> AttentionInput:
        config, prefix = self.config, f"{layer}.self_attn"
        window = config.windows()[index]
        # A window that no request can outgrow is full attention, which backends serve faster.
        spec = config.attention(window if window and window < self.context.context_length else None)
        query_norm, key_norm = (
            self.rms_norm(f"{prefix}.{name}", spec.head_dim) if self.extras.head_norms else None
            for name in ("q_norm", "k_norm")
        )
        qkv = self.qkv_sizes(prefix, spec)
        return AttentionInput(
            self.context,
            self.heads.local(spec),
            norm=self.rms_norm(f"{layer}.input_layernorm", config.hidden_size),
            qkv=Linear(self.context, config.hidden_size, qkv, bias=self.extras.qkv_bias),
            rotary=self.rotary_of(index),
            query_norm=query_norm,
            key_norm=key_norm,
        )

    def attention_output(self, layer: str) -> Linear:
        inputs = self.heads.queries * self.config.attention_width
        outputs = {f"{layer}.self_attn.o_proj": self.config.hidden_size}
        return Linear(self.context, inputs, outputs, bias=self.extras.output_bias)

    def qkv_sizes(self, prefix: str, spec: AttentionSpec) -> dict[str, Share]:
        q_size, kv_size = self.heads.queries * spec.head_dim, self.heads.kv * spec.head_dim
        return {
            f"{prefix}.q_proj": q_size,
            f"{prefix}.k_proj": kv_size,
            f"{prefix}.v_proj": kv_size,
        }

    @cached_property
    def heads(self) -> Heads:
        return split_heads(self.context, self.config.num_attention_heads, self.config.kv_heads)

    def rotary_of(self, index: int) -> Rotary:
        return self.rotary

    @cached_property
    def rotary(self) -> Rotary:
        return build_rotary(self.context, self.config)

    def feed_forward(self, index: int, layer: str) -> Callable[[Tensor], Tensor]:
        norm = self.feed_forward_norm(layer)
        gate, down = self.mlp(f"{layer}.mlp", norm, self.config.intermediate_size)
        return FeedForward(gate, ResidualProjection(self.context, down))

    def feed_forward_norm(self, layer: str) -> RMSNorm:
        return self.rms_norm(f"{layer}.post_attention_layernorm", self.config.hidden_size)

    def mlp(self, prefix: str, norm: RMSNorm, width: int) -> tuple[GatedProjection, Linear]:
        context, size, bias = self.context, self.config.hidden_size, self.extras.mlp_bias
        inner = split(context, width, "intermediate_size")
        gate_up = Linear(context, size, self.gate_up_sizes(prefix, inner), bias=bias)
        gate = GatedProjection(
            context, norm=norm, gate_up=gate_up, activation=self.config.activation
        )
        return gate, Linear(context, inner, {f"{prefix}.down_proj": size}, bias=bias)

    def gate_up_sizes(self, prefix: str, inner: Share) -> dict[str, Share]:
        return {f"{prefix}.gate_proj": inner, f"{prefix}.up_proj": inner}

    def rms_norm(self, prefix: str, size: int) -> RMSNorm:
        return RMSNorm(self.context, prefix, size, self.config.rms_norm_eps)
