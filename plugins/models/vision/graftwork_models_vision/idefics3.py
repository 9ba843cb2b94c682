"""SmolVLM and Idefics3: a SigLIP tower over square tiles, in front of a Llama."""

import torch
from torch import Tensor
from torch.nn import functional

from graftwork.api import ConfigurationError, ImageEncoder, ModelContext
from graftwork.layers import LayerNorm, parameter
from graftwork_models_standard.architectures import LlamaConfig
from graftwork_models_standard.config import parse, text_values
from graftwork_models_standard.decoder import Decoder
from graftwork_models_vision.configs import Idefics3Config, SiglipConfig
from graftwork_models_vision.settings import TileSettings, read_settings
from graftwork_models_vision.towers import PixelScaling, attend_within, projection, tower_context

_TOWER, _CONNECTOR = "model.vision_model", "model.connector"


class Idefics3(Decoder[LlamaConfig]):
    renames = {"model.text_model.": "model."}

    def __init__(self, context: ModelContext) -> None:
        whole = parse(context.config.values, Idefics3Config)
        values = context.config.values
        if (family := (values.get("text_config") or {}).get("model_type", "llama")) != "llama":
            raise ConfigurationError(f"The model's text_config is a {family}, but must be a llama.")
        tied = {"tie_word_embeddings": whole.tie_word_embeddings}
        config = parse({**text_values(values), **tied}, LlamaConfig, "text_config")
        super().__init__(context, config, config.extras)
        if context.takes_images:
            own = tower_context(context, _TOWER, _CONNECTOR)
            self.image_encoder = _Tower(own, whole, config.hidden_size)

    def weight_name(self, stored_name: str) -> str | None:
        if not self.image_encoder and stored_name.startswith((_TOWER, _CONNECTOR)):
            return None
        return super().weight_name(stored_name)


class _Tower(ImageEncoder):
    def __init__(self, context: ModelContext, whole: Idefics3Config, width: int) -> None:
        config, settings = whole.vision_config, read_settings(context.config, TileSettings)
        size, patch = config.hidden_size, config.patch_size
        self.width = width
        self.largest_shape = (settings.max_tiles, 3, settings.tile_size, settings.tile_size)
        self._kernels = context.kernels
        self._patch_size, self._merge = patch, whole.scale_factor
        self._across = settings.tile_size // patch
        if not self._across or self._across % self._merge:
            raise ConfigurationError(
                f"Tiles of {settings.tile_size} pixels don't divide into this model's tokens. "
                "Check max_image_size in its preprocessor_config.json."
            )
        self._scaling = PixelScaling(context, settings)
        prefix, learned = f"{_TOWER}.embeddings", config.image_size // patch
        self._filters = parameter(
            context, f"{prefix}.patch_embedding.weight", size, 3, patch, patch
        )
        self._bias = parameter(context, f"{prefix}.patch_embedding.bias", size)
        self._places = parameter(context, f"{prefix}.position_embedding.weight", learned**2, size)
        self._place_ids = _place_ids(self._across, learned).to(context.device)
        layers = (f"{_TOWER}.encoder.layers.{index}" for index in range(config.num_hidden_layers))
        self._layers = [_Layer(context, config, layer) for layer in layers]
        self._norm = LayerNorm(context, f"{_TOWER}.post_layernorm", size, config.layer_norm_eps)
        outputs = {f"{_CONNECTOR}.modality_projection.proj": width}
        self._projection = projection(context, size * self._merge**2, outputs, bias=False)

    def encode(self, pixels: Tensor) -> Tensor:
        tiles, across, patch, merge = len(pixels), self._across, self._patch_size, self._merge
        covered = pixels[:, :, : across * patch, : across * patch].permute(0, 2, 3, 1)
        grid = self._scaling(covered).reshape(tiles, across, patch, across, patch, 3)
        patches = grid.permute(0, 1, 3, 5, 2, 4).reshape(tiles * across**2, -1)
        hidden = self._kernels.linear(patches, self._filters.flatten(1), self._bias)
        hidden.view(tiles, across**2, -1).add_(self._places.index_select(0, self._place_ids))
        for layer in self._layers:
            hidden = layer(hidden, across**2)
        # Each square of patches becomes one token.
        squares = self._norm(hidden).view(-1, merge, across // merge, merge * hidden.shape[1])
        return self._projection(squares.transpose(1, 2).reshape(len(hidden) // merge**2, -1))


class _Layer:
    def __init__(self, context: ModelContext, config: SiglipConfig, prefix: str) -> None:
        size, inner, eps = config.hidden_size, config.intermediate_size, config.layer_norm_eps
        self._heads = config.num_attention_heads
        self._approximate = "none" if config.hidden_act == "gelu" else "tanh"
        self._first_norm = LayerNorm(context, f"{prefix}.layer_norm1", size, eps)
        qkv = {f"{prefix}.self_attn.{name}_proj": size for name in "qkv"}
        self._qkv = projection(context, size, qkv)
        self._output = projection(context, size, {f"{prefix}.self_attn.out_proj": size})
        self._second_norm = LayerNorm(context, f"{prefix}.layer_norm2", size, eps)
        self._up = projection(context, size, {f"{prefix}.mlp.fc1": inner})
        self._down = projection(context, inner, {f"{prefix}.mlp.fc2": size})

    def __call__(self, hidden: Tensor, tile_length: int) -> Tensor:
        qkv = self._qkv(self._first_norm(hidden)).view(len(hidden), 3, self._heads, -1)
        hidden.add_(self._output(attend_within(tile_length, *qkv.unbind(1))))
        inner = functional.gelu(self._up(self._second_norm(hidden)), approximate=self._approximate)
        return hidden.add_(self._down(inner))


def _place_ids(across: int, learned: int) -> Tensor:
    """The learned position that each patch of a tile falls in, rounded as in transformers."""
    shares = torch.arange(across, dtype=torch.float32) * (1 / torch.tensor(across))
    edges = torch.arange(1 / learned, 1.0, 1 / learned, dtype=torch.float32)
    steps = torch.bucketize(shares, edges, right=True)
    return (steps[:, None] * learned + steps).flatten()
