"""The keys of config.json that all the architectures read."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec

from graftwork.api import AttentionSpec, ConfigurationError

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(gt=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
LayerType = Literal["full_attention", "sliding_attention"]

ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
"""From the names that `hidden_act` takes to those of `Kernels.gate`."""


def parse(values: Mapping[str, Any], into: type[T], where: str = "config") -> T:
    try:
        return msgspec.convert(values, into)
    except msgspec.ValidationError as error:
        raise ConfigurationError(
            f"The model's {where} can't be run: {error}. If the value is a mistake, "
            "correct it in config.json or with json_model_override_args."
        ) from None


def text_values(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """The keys of a multimodal checkpoint's language model. Those at the top level win."""
    if isinstance(text := values.get("text_config"), dict):
        return text | {key: value for key, value in values.items() if value is not None}
    return values


class DecoderConfig(msgspec.Struct, kw_only=True, frozen=True):
    """Defaults, here and in subclasses, are those that transformers gives to an omitted key."""

    default_rope_theta: ClassVar[float] = 10_000.0
    may_rotate_partly: ClassVar[bool] = False
    rope_aliases: ClassVar[Mapping[str, str]] = {}
    """What a `rope_type` means in this family, where that is not the usual."""

    intermediate_size: Count
    max_position_embeddings: Count
    hidden_size: Count = 4096
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: str = "silu"
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: Positive | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    original_max_position_embeddings: Count | None = None
    partial_rotary_factor: float | None = None
    is_causal: bool = True

    def __post_init__(self) -> None:
        _ = self.activation
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        if self.head_size < 4 or self.head_size % 2:
            raise ValueError(
                f"head_dim is {self.head_size}, but RoPE needs two or more whole pairs"
            )
        if not self.is_causal:
            raise ValueError("is_causal is false, but only causal attention is supported")
        if len(self.windows()) != self.num_hidden_layers:
            raise ValueError("the length of layer_types is not num_hidden_layers")

    @property
    def activation(self) -> str:
        return activation_named(self.hidden_act, "hidden_act")

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def attention_width(self) -> int:
        """What one head gives to the output projection."""
        return self.head_size

    def windows(self) -> list[int | None]:
        """Each layer's attention window."""
        return [None] * self.num_hidden_layers

    def attention(self, window: int | None) -> AttentionSpec:
        return AttentionSpec(
            num_heads=self.num_attention_heads,
            num_kv_heads=self.kv_heads,
            head_dim=self.head_size,
            scale=self.head_size**-0.5,
            window=window,
        )


def activation_named(name: str, key: str) -> str:
    if name not in ACTIVATIONS:
        raise ValueError(f"{key} is {name!r}, not {' or '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


def check_top_k(top_k: int, choices: int) -> None:
    if top_k > choices:
        raise ValueError(f"num_experts_per_tok is {top_k}, but there are {choices} to choose from")


def interleaved_layers(count: int, period: int) -> list[LayerType]:
    """Sliding layers, with a full one at the end of each period."""
    return ["sliding_attention" if (i + 1) % period else "full_attention" for i in range(count)]


def windows_by_type(layer_types: list[LayerType], window: int | None) -> list[int | None]:
    if window is None and "sliding_attention" in layer_types:
        raise ValueError("layer_types has sliding_attention, but no sliding_window is in use")
    return [window if kind == "sliding_attention" else None for kind in layer_types]
