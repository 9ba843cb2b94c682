"""Qwen2.5-VL: a Qwen2 whose rotary pairs follow three axes, behind a tower with windows."""

from dataclasses import replace

import msgspec
import torch
from torch import Tensor

from graftwork.api import Batch, ConfigurationError, ModelContext
from graftwork_models_standard.architectures import Qwen2Config
from graftwork_models_standard.config import Count, Positive, parse, text_values
from graftwork_models_standard.decoder import Decoder, Extras
from graftwork_models_vision.configs import QwenVLConfig
from graftwork_models_vision.qwen_tower import PREFIX, QwenTower
from graftwork_models_vision.towers import tower_context


class TextConfig(Qwen2Config, kw_only=True, frozen=True):
    default_rope_theta = 1_000_000.0
    rope_aliases = {"mrope": "default"}

    hidden_size: Count = 8192
    intermediate_size: Count = 29568
    num_hidden_layers: Count = 80
    num_attention_heads: Count = 64
    num_key_value_heads: Count | None = 8
    rms_norm_eps: Positive = 1e-5
    max_window_layers: int = 80


class _Axes(msgspec.Struct):
    mrope_section: tuple[Count, Count, Count] = (16, 24, 24)
    """How many rotary pairs follow the time, the row and the column."""


class Qwen25VL(Decoder[TextConfig]):
    renames = {"model.language_model.": "model.", f"model.{PREFIX}.": f"{PREFIX}."}

    def __init__(self, context: ModelContext) -> None:
        whole = parse(context.config.values, QwenVLConfig)
        values = context.config.values
        text = values.get("text_config") or {}
        tied = whole.tie_word_embeddings or bool(text.get("tie_word_embeddings"))
        config = parse({**text_values(values), "tie_word_embeddings": tied}, TextConfig)
        super().__init__(context, config, Extras(qkv_bias=True))
        if not context.takes_images:
            return
        rope = (config.rope_parameters or {}) | (config.rope_scaling or {})
        pairs = parse(rope, _Axes).mrope_section
        if 2 * sum(pairs) != config.head_size:
            raise ConfigurationError("The model's mrope_section must add up to half of a head.")
        if whole.vision_config.out_hidden_size != config.hidden_size:
            raise ConfigurationError("The model's out_hidden_size must be its text's hidden_size.")
        self.image_encoder = QwenTower(tower_context(context, PREFIX), whole.vision_config)
        axes = [axis for axis, count in enumerate(pairs) for _ in range(count)]
        self._column_axes = torch.tensor(axes * 2, device=context.device)

    def weight_name(self, stored_name: str) -> str | None:
        name = super().weight_name(stored_name)
        return None if name and name.startswith(PREFIX) and not self.image_encoder else name

    def forward(self, batch: Batch) -> Tensor:
        if batch.coordinates is None:
            return super().forward(batch)
        # With a row for each token of the step, the fused kernels need to know of no axes.
        by_position, rows = self.rotary.table, batch.coordinates.index_select(1, self._column_axes)
        self.rotary.table = by_position.gather(0, rows)
        tokens = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
        try:
            return super().forward(replace(batch, positions=tokens))
        finally:
            self.rotary.table = by_position
