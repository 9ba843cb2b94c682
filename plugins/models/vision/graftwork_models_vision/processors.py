"""Resizes images as transformers does, and spells their tokens.

Pixels stay bytes, a quarter of the size of floats, until the device scales them.
"""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from graftwork.api import MediaContext, MediaProcessor, MediaRequest, PreparedImage, RequestError
from graftwork_models_standard.config import parse
from graftwork_models_vision.configs import Idefics3Config, QwenVLConfig
from graftwork_models_vision.reading import ImageReader
from graftwork_models_vision.settings import PatchSettings, TileSettings, read_settings

_MAX_ASPECT_RATIO = 200
_BORDER = "<fake_token_around_image>"


class ImageProcessor(MediaProcessor):
    def __init__(self, context: MediaContext) -> None:
        super().__init__(context)
        self._reader = ImageReader(context.options)

    def prepare(self, request: MediaRequest) -> Iterator[PreparedImage]:
        return self._reader.read(request.images, request.is_remote, self.fit)

    @abstractmethod
    def fit(self, image: Image.Image) -> PreparedImage:
        """From an RGB image. A `RequestError` goes on from the words "Image 1"."""


class TileProcessor(ImageProcessor):
    """Gives `[tiles, 3, size, size]`: the rows of tiles if there are any, then the whole."""

    def __init__(self, context: MediaContext) -> None:
        super().__init__(context)
        config = parse(context.config.values, Idefics3Config)
        settings = read_settings(context.config, TileSettings)
        self.placeholder_id = config.image_token_id
        self._tile_tokens = config.tokens_in(settings.tile_size)
        self._cut: Any = Idefics3ImageProcessorPil(
            size={"longest_edge": settings.size.longest_edge},
            max_image_size={"longest_edge": settings.tile_size},
            do_image_splitting=settings.do_image_splitting,
            resample=settings.resample,
            do_rescale=False,
            do_normalize=False,
            do_pad=False,
        )

    def fit(self, image: Image.Image) -> PreparedImage:
        if (tokenizer := self.context.tokenizer) is None:
            raise RequestError("needs a tokenizer with this model, but skip_tokenizer_init is set.")
        cut = self._cut([[image]], return_row_col_info=True)
        rows, columns = range(cut["rows"][0][0]), range(cut["cols"][0][0])
        tile = (
            tokenizer.decode([self.placeholder_id], skip_special_tokens=False) * self._tile_tokens
        )
        lines = [
            "".join(f"{_BORDER}<row_{r + 1}_col_{c + 1}>{tile}" for c in columns) for r in rows
        ]
        overview = f"{_BORDER}<global-img>{tile}{_BORDER}"
        text = "\n".join([*lines, "", overview]) if lines else overview
        [token_ids] = tokenizer.encode([text], add_special_tokens=False)
        tiles = np.stack(cut["pixel_values"][0])
        if token_ids.count(self.placeholder_id) != len(tiles) * self._tile_tokens:
            raise RequestError("can't be spelled by this tokenizer. Use the model's own.")
        return PreparedImage(token_ids=token_ids, pixels=tiles)


class PatchProcessor(ImageProcessor):
    """Gives `[height, width, 3]`, in whole cells."""

    def __init__(self, context: MediaContext) -> None:
        super().__init__(context)
        config = parse(context.config.values, QwenVLConfig)
        self.placeholder_id = config.image_token_id
        self._cell_size = config.vision_config.cell_size
        self._settings = read_settings(context.config, PatchSettings)

    def fit(self, image: Image.Image) -> PreparedImage:
        if max(image.size) > _MAX_ASPECT_RATIO * min(image.size):
            raise RequestError(
                f"has {image.width} x {image.height} pixels, and this model takes no side over "
                f"{_MAX_ASPECT_RATIO} times the other. Crop or pad it."
            )
        cell, settings = self._cell_size, self._settings
        height, width = smart_resize(image.height, image.width, cell, *settings.areas)
        return PreparedImage(
            token_ids=[self.placeholder_id] * (height * width // cell**2),
            pixels=np.asarray(image.resize((width, height), settings.resample)),
        )
