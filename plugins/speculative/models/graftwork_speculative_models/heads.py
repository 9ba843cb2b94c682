"""The heads of EAGLE (Li et al., 2024) and EAGLE-3 (2025), in their published layouts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count, takewhile
from typing import Any, ClassVar

import msgspec
import torch
from torch import Tensor

from graftwork.api import Batch, ConfigurationError, Conversion, DraftHead, Model, ModelContext
from graftwork.layers import (
    Embedding,
    GatedProjection,
    Linear,
    LogitsHead,
    ResidualProjection,
    RMSNorm,
)
from graftwork_models_standard.architectures import LlamaConfig
from graftwork_models_standard.config import Count
from graftwork_models_standard.decoder import Decoder, FeedForward
from graftwork_models_standard.rope import build_rotary


class _Taps(msgspec.Struct, frozen=True):
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    """The layers whose outputs it was trained on."""
    use_aux_hidden_state: bool | None = None
    """If false, it reads the target's final state alone, and needs no `fc`."""


class HeadConfig(LlamaConfig, kw_only=True, frozen=True):
    rope_aliases: ClassVar[Mapping[str, str]] = {"mrope": "default"}

    bias: bool = True
    qkv_bias: bool = False
    draft_vocab_size: Count | None = None
    target_hidden_size: Count | None = None
    eagle_config: _Taps | None = None
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    """Here, unlike in `eagle_config`, the layers whose inputs it was trained on."""
    norm_before_residual: bool | None = None
    norm_output: bool | None = None

    @property
    def reads_final_state(self) -> bool:
        return self.eagle_config is not None and self.eagle_config.use_aux_hidden_state is False


class _Layer:
    """A decoder layer whose attention takes an input that its head has prepared."""

    def __init__(self, head: "_Head", prefix: str, inputs: int) -> None:
        context, config, size = head.context, head.config, head.hidden_size
        self._kernels, self._rotary = context.kernels, head.rotary
        self._spec, self._index = config.attention(None), len(context.attention_layers)
        context.attention_layers.append(self._spec)
        self._heads = [config.num_attention_heads, config.kv_heads, config.kv_heads]
        own, mlp, inner = f"{prefix}.self_attn", f"{prefix}.mlp", config.intermediate_size
        qkv = {
            f"{own}.{name}_proj": count * config.head_size
            for name, count in zip("qkv", self._heads, strict=True)
        }
        biased = head.stores(f"{own}.q_proj.bias", config.qkv_bias or config.attention_bias)
        self._qkv = Linear(context, inputs, qkv, bias=biased)
        normed = "qk" if head.stores(f"{own}.q_norm.weight", False) else ""
        self._norms = [head.norm(f"{own}.{name}_norm", config.head_size) for name in normed]
        biased = head.stores(f"{own}.o_proj.bias", config.attention_bias)
        output = Linear(context, qkv[f"{own}.q_proj"], {f"{own}.o_proj": size}, bias=biased)
        self._output = ResidualProjection(context, output)
        gate_up = {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}
        gate = GatedProjection(
            context,
            norm=head.norm(f"{prefix}.post_attention_layernorm"),
            gate_up=Linear(context, size, gate_up, bias=config.mlp_bias),
            activation=config.activation,
        )
        down = Linear(context, inner, {f"{mlp}.down_proj": size}, bias=config.mlp_bias)
        self._feed_forward = FeedForward(gate, ResidualProjection(context, down))

    def __call__(self, x: Tensor, hidden: Tensor, batch: Batch) -> Tensor:
        heads, index = torch.unflatten(self._qkv(x), 1, (-1, self._spec.head_dim)), self._index
        queries, keys, values = heads.split_with_sizes(self._heads, dim=1)
        if self._norms:
            queries, keys = map(_norm_heads, self._norms, (queries, keys))
        keys = self._rotary(keys, batch.positions)
        self._kernels.write_kv(keys, values, batch.kv[index], batch.slots[index])
        attended = batch.attend(index, self._rotary(queries, batch.positions))
        return self._feed_forward(self._output.run(attended.flatten(1), hidden))


def _norm_heads(norm: RMSNorm, heads: Tensor) -> Tensor:
    return norm(heads.flatten(0, 1)).view(heads.shape)


class _Head(DraftHead):
    def __init__(self, context: ModelContext, target: Model) -> None:
        theirs, own = target.context.config, context.config
        super().__init__(replace(context, config=replace(own, vocab_size=theirs.vocab_size)))
        if not isinstance(target, Decoder):
            raise ConfigurationError(
                f"An EAGLE head can't draft for this implementation of {theirs.architecture}. "
                "Set speculative_algorithm to STANDALONE or NGRAM."
            )
        self.target: Decoder[Any] = target
        values = {**(own.values.get("transformer_layer_config") or {}), **own.values}
        try:
            self.config = msgspec.convert(values, HeadConfig)
        except msgspec.ValidationError as error:
            raise ConfigurationError(
                f"The EAGLE head can't be run: {error}. If the value is a mistake, correct it in "
                "the head's config.json."
            ) from None
        self.hidden_size = self.config.hidden_size
        if own.quantization:
            raise ConfigurationError("The EAGLE head is quantized. Use its plain weights.")
        self._check_width(self.config.target_hidden_size or self.hidden_size)
        self.rotary = build_rotary(context, self.config)
        self._stored = {name.removeprefix("model.") for name in own.stored_tensors()}
        if not (self.config.reads_final_state or self.stores("fc.weight", True)):
            raise ConfigurationError(
                "The draft checkpoint has no fc.weight, so it is no EAGLE head. For a whole "
                "model, set speculative_algorithm to STANDALONE."
            )
        is_third = any(name.endswith(".hidden_norm.weight") for name in self._stored)
        if self._stored and is_third != isinstance(self, Eagle3):
            name = "EAGLE3" if is_third else "EAGLE"
            raise ConfigurationError(
                f"The draft checkpoint has the layout of {name}. Set speculative_algorithm to that."
            )

    def stores(self, name: str, by_config: bool) -> bool:
        """Published configs don't always say what their checkpoints hold."""
        return name in self._stored if self._stored else by_config

    def norm(self, prefix: str, size: int | None = None) -> RMSNorm:
        return RMSNorm(self.context, prefix, size or self.hidden_size, self.config.rms_norm_eps)

    def weight_name(self, stored_name: str) -> str | None:
        name = stored_name.removeprefix("model.")
        is_optional = name in ("embed_tokens.weight", "lm_head.weight", "fc.weight")
        is_spare = name == "t2d" or name.endswith("rotary_emb.inv_freq")
        return None if is_spare or (is_optional and name not in self.context.weights) else name

    def _check_width(self, size: int) -> None:
        if size != self.target.hidden_size:
            raise ConfigurationError(
                f"The EAGLE head needs a target with a hidden_size of {size}, and this one has "
                f"{self.target.hidden_size}. Use a head that was trained for this model."
            )


class Eagle(_Head):
    """Predicts the target's next final state, and so uses the target's embedding and head."""

    def __init__(self, context: ModelContext, target: Model) -> None:
        super().__init__(context, target)
        self._check_width(self.hidden_size)
        size, biased = self.hidden_size, self.stores("fc.bias", self.config.bias)
        self._fc = Linear(self.context, 2 * size, {"fc": size}, bias=biased)
        prefixes = [f"layers.{index}" for index in range(self.config.num_hidden_layers)]
        self._layers = [_Layer(self, prefix, size) for prefix in prefixes]
        self._norms = [self.norm(f"{prefix}.input_layernorm") for prefix in prefixes[1:]]

    def features(self, tapped: Sequence[Tensor], final: Tensor) -> Tensor:
        return final

    def forward(self, batch: Batch) -> Tensor:
        assert batch.features is not None
        hidden = self._fc(torch.cat([self.target.embedding(batch.token_ids), batch.features], 1))
        hidden = self._layers[0](hidden, hidden, batch)
        for layer, norm in zip(self._layers[1:], self._norms, strict=True):
            hidden = layer(norm(hidden), hidden, batch)
        return hidden

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        self.target.logits(hidden, out)


class Eagle3(_Head):
    """Mixes a low, a middle and a high layer's states, and scores only the commoner tokens."""

    def __init__(self, context: ModelContext, target: Model) -> None:
        super().__init__(context, target)
        context, config, size = self.context, self.config, self.hidden_size
        if config.reads_final_state:
            self._check_width(size)
        else:
            self.tapped_layers = self._choose_layers(self.target.config.num_hidden_layers)
        taps, width = len(self.tapped_layers), self.target.hidden_size
        apart, jointly, biased = (
            self.stores(name, False)
            for name in ("fc_norm.0.weight", "input_norm.weight", "fc.bias")
        )
        self._tap_norms = [self.norm(f"fc_norm.{i}", width) for i in range(taps) if apart]
        self._joint_norm = self.norm("input_norm", taps * width) if taps and jointly else None
        self._fc = Linear(context, taps * width, {"fc": size}, bias=biased) if taps else None
        has_own = size != width or self.stores("embed_tokens.weight", False)
        self._embedding = (
            Embedding(context, "embed_tokens", size) if has_own else self.target.embedding
        )
        layer = "layers.0" if self.stores("layers.0.hidden_norm.weight", False) else "midlayer"
        self._token_norm = self.norm(f"{layer}.input_layernorm")
        self._feature_norm = self.norm(f"{layer}.hidden_norm")
        self._layer = _Layer(self, layer, 2 * size)
        later = (f"layers.{index}" for index in count(1))
        self._later_layers = [
            (self.norm(f"{prefix}.input_layernorm"), _Layer(self, prefix, size))
            for prefix in takewhile(lambda p: f"{p}.input_layernorm.weight" in self._stored, later)
        ]
        self._final_norm = self.norm("norm")
        self._num_scored = config.draft_vocab_size or context.config.vocab_size
        narrow = replace(context, config=replace(context.config, vocab_size=self._num_scored))
        could_borrow = (self._num_scored, size) == (context.config.vocab_size, width)
        has_own = not could_borrow or self.stores("lm_head.weight", True)
        self._head = LogitsHead(narrow, "lm_head", size) if has_own else self.target.head
        self._target_ids = torch.arange(self._num_scored, device=context.device)
        if self.stores("d2t", self._num_scored != context.config.vocab_size):
            context.weights["d2t"] = self._target_ids
            context.conversions["d2t"] = Conversion([self._num_scored], ["d2t"], self._add_ids)
        elif self._num_scored != context.config.vocab_size:
            raise ConfigurationError("The EAGLE3 head has a draft_vocab_size, but lacks its d2t.")

    def features(self, tapped: Sequence[Tensor], final: Tensor) -> Tensor:
        if not self._fc:
            return final
        if self._tap_norms:
            tapped = [norm(states) for norm, states in zip(self._tap_norms, tapped, strict=True)]
        joined = torch.cat(list(tapped), 1)
        return self._fc(self._joint_norm(joined) if self._joint_norm else joined)

    def forward(self, batch: Batch) -> Tensor:
        assert batch.features is not None
        tokens = self._token_norm(self._embedding(batch.token_ids))
        normed = self._feature_norm(batch.features)
        residual = normed if self.config.norm_before_residual else batch.features
        hidden = self._layer(torch.cat([tokens, normed], 1), residual, batch)
        for norm, layer in self._later_layers:
            hidden = layer(norm(hidden), hidden, batch)
        return self._final_norm(hidden) if self.config.norm_output else hidden

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        scores = out.new_empty(len(hidden), self._num_scored)
        self._head(hidden if self.config.norm_output else self._final_norm(hidden), scores)
        out.fill_(-torch.inf).index_copy_(1, self._target_ids, scores)

    def _choose_layers(self, depth: int) -> list[int]:
        """Those whose inputs it reads. `depth` stands for the output of the last."""
        nested = (self.config.eagle_config or _Taps()).eagle_aux_hidden_state_layer_ids or ()
        # No layer has the index `depth`, so a list with it counts inputs.
        stated = [index + (depth not in nested) for index in nested]
        layers = (
            stated or self.config.eagle_aux_hidden_state_layer_ids or [2, depth // 2, depth - 3]
        )
        if not all(0 <= layer <= depth for layer in layers):
            raise ConfigurationError(
                f"The EAGLE3 head reads the inputs of layers {layers}, but the target has {depth} "
                "layers. Use a head that was trained for this model."
            )
        return layers

    def _add_ids(self, offsets: Tensor) -> list[Tensor]:
        """`d2t` holds how far each of the head's ids is below the target's for that token."""
        ids = offsets.long() + torch.arange(len(offsets), device=offsets.device)
        if ids.min() < 0 or ids.max() >= self.context.config.vocab_size:
            raise ConfigurationError(
                "The EAGLE3 head's d2t leads outside the target's vocabulary. Use a head that was "
                "trained for this model."
            )
        return [ids]
