"""Llama, Mistral, Qwen2 and Qwen3, which differ only in defaults, windows and extra weights."""

from graftwork.api import ModelContext
from graftwork_models_standard.config import Count, DecoderConfig, LayerType, parse, windows_by_type
from graftwork_models_standard.decoder import Decoder, Extras


class LlamaConfig(DecoderConfig, kw_only=True, frozen=True):
    intermediate_size: Count = 11008
    max_position_embeddings: Count = 2048
    attention_bias: bool = False
    mlp_bias: bool = False

    @property
    def extras(self) -> Extras:
        bias = self.attention_bias
        return Extras(qkv_bias=bias, output_bias=bias, mlp_bias=self.mlp_bias)


class Llama(Decoder[LlamaConfig]):
    def __init__(self, context: ModelContext) -> None:
        config = parse(context.config.values, LlamaConfig)
        super().__init__(context, config, config.extras)


class MistralConfig(DecoderConfig, kw_only=True, frozen=True):
    intermediate_size: Count = 14336
    max_position_embeddings: Count = 131072
    num_key_value_heads: Count | None = 8
    sliding_window: Count | None = 4096
    layer_types: list[LayerType] | None = None

    def windows(self) -> list[int | None]:
        if self.layer_types is not None:
            return windows_by_type(self.layer_types, self.sliding_window)
        return [self.sliding_window] * self.num_hidden_layers


class Mistral(Decoder[MistralConfig]):
    def __init__(self, context: ModelContext) -> None:
        super().__init__(context, parse(context.config.values, MistralConfig), Extras())


class Qwen2Config(DecoderConfig, kw_only=True, frozen=True):
    intermediate_size: Count = 22016
    max_position_embeddings: Count = 32768
    num_key_value_heads: Count | None = 32
    use_sliding_window: bool = False
    sliding_window: Count | None = 4096
    max_window_layers: int = 28
    """Despite the name, how many layers come before the first with a window."""
    layer_types: list[LayerType] | None = None

    def windows(self) -> list[int | None]:
        window = self.sliding_window if self.use_sliding_window else None
        if self.layer_types is not None:
            return windows_by_type(self.layer_types, window)
        layers = range(self.num_hidden_layers)
        return [window if index >= self.max_window_layers else None for index in layers]


class Qwen2(Decoder[Qwen2Config]):
    def __init__(self, context: ModelContext) -> None:
        super().__init__(context, parse(context.config.values, Qwen2Config), Extras(qkv_bias=True))


class Qwen3Config(Qwen2Config, kw_only=True, frozen=True):
    head_dim: Count | None = 128
    attention_bias: bool = False


class Qwen3(Decoder[Qwen3Config]):
    def __init__(self, context: ModelContext) -> None:
        config = parse(context.config.values, Qwen3Config)
        bias = config.attention_bias
        super().__init__(context, config, Extras(qkv_bias=bias, output_bias=bias, head_norms=True))
