"""How a checkpoint wants its images resized and scaled. Both processes read this."""

from typing import Annotated, TypeVar

import msgspec

from graftwork.api import ModelConfig
from graftwork_models_standard.config import Count, Positive, parse

Settings = TypeVar("Settings", bound="PixelSettings")


class PixelSettings(msgspec.Struct, kw_only=True, frozen=True):
    """Defaults, here and in subclasses, are those that transformers gives to an omitted key."""

    do_resize: bool = True
    do_rescale: bool = True
    rescale_factor: Positive = 1 / 255
    do_normalize: bool = True
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)
    resample: Annotated[int, msgspec.Meta(ge=0, le=5)] = 1

    def __post_init__(self) -> None:
        if not self.do_resize:
            raise ValueError("do_resize is false, so nothing would bound an image's tokens")


class _Edge(msgspec.Struct, frozen=True):
    longest_edge: Count


class TileSettings(PixelSettings, kw_only=True, frozen=True):
    size: _Edge = _Edge(4 * 364)
    max_image_size: _Edge = _Edge(364)
    do_image_splitting: bool = True

    @property
    def tile_size(self) -> int:
        return self.max_image_size.longest_edge

    @property
    def max_tiles(self) -> int:
        across = -(-self.size.longest_edge // self.tile_size) if self.do_image_splitting else 0
        return across**2 + 1


class _Areas(msgspec.Struct, frozen=True):
    """Despite the names, these count pixels."""

    shortest_edge: Count = 56 * 56
    longest_edge: Count = 28 * 28 * 1280


class PatchSettings(PixelSettings, kw_only=True, frozen=True):
    image_mean: tuple[float, float, float] = (0.48145466, 0.4578275, 0.40821073)
    image_std: tuple[Positive, Positive, Positive] = (0.26862954, 0.26130258, 0.27577711)
    resample: Annotated[int, msgspec.Meta(ge=0, le=5)] = 3
    size: _Areas = _Areas()
    min_pixels: Count | None = None
    max_pixels: Count | None = None

    @property
    def areas(self) -> tuple[int, int]:
        """The fewest and the most pixels after resizing."""
        return self.min_pixels or self.size.shortest_edge, self.max_pixels or self.size.longest_edge


def read_settings(config: ModelConfig, into: type[Settings]) -> Settings:
    """From either file that transformers saves them in, under the config's `image_processor`."""
    stored = config.read_settings("processor_config.json").get("image_processor")
    stored = stored or config.read_settings("preprocessor_config.json")
    values = {**stored, **config.values.get("image_processor", {})}
    return parse({k: v for k, v in values.items() if v is not None}, into, "image_processor")
