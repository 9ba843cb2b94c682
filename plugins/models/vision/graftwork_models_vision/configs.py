"""The keys of config.json for images. Defaults are those that transformers gives."""

from typing import Literal

import msgspec

from graftwork_models_standard.config import Count, Positive, activation_named


class SiglipConfig(msgspec.Struct, kw_only=True, frozen=True):
    hidden_size: Count = 1152
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 16
    num_channels: Literal[3] = 3
    image_size: Count = 224
    patch_size: Count = 32
    hidden_act: Literal["gelu", "gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    layer_norm_eps: Positive = 1e-6

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size is not a multiple of num_attention_heads")


class Idefics3Config(msgspec.Struct, kw_only=True, frozen=True):
    vision_config: SiglipConfig
    image_token_id: int = 128257
    scale_factor: Count = 2
    tie_word_embeddings: bool = False

    def tokens_in(self, tile_size: int) -> int:
        return (tile_size // self.vision_config.patch_size // self.scale_factor) ** 2


class _Rope(msgspec.Struct, frozen=True):
    rope_theta: Positive = 10_000.0


class QwenTowerConfig(msgspec.Struct, kw_only=True, frozen=True):
    depth: Count = 32
    hidden_size: Count = 3584
    intermediate_size: Count = 3420
    out_hidden_size: Count = 3584
    num_heads: Count = 16
    hidden_act: str = "silu"
    in_channels: Literal[3] = 3
    patch_size: Count = 14
    temporal_patch_size: Count = 2
    spatial_merge_size: Count = 2
    window_size: Count = 112
    fullatt_block_indexes: tuple[int, ...] = (7, 15, 23, 31)
    rope_parameters: _Rope | None = None

    def __post_init__(self) -> None:
        _ = self.activation
        if self.hidden_size % (4 * self.num_heads):
            raise ValueError("hidden_size is not a multiple of four times num_heads")
        if self.window_size < self.cell_size:
            raise ValueError("window_size is less than one token's patches")

    @property
    def activation(self) -> str:
        return activation_named(self.hidden_act, "hidden_act")

    @property
    def cell_size(self) -> int:
        """The side, in pixels, of the square that becomes one token."""
        return self.patch_size * self.spatial_merge_size

    @property
    def rope_theta(self) -> float:
        return (self.rope_parameters or _Rope()).rope_theta


class QwenVLConfig(msgspec.Struct, kw_only=True, frozen=True):
    vision_config: QwenTowerConfig
    image_token_id: int = 151655
    tie_word_embeddings: bool = False
