"""The suite for a `MediaProcessor`."""

import copy
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from graftwork.api import (
    LoaderContext,
    MediaContext,
    MediaProcessor,
    MediaRequest,
    PreparedImage,
    RequestError,
    Source,
    TokenizerContext,
)
from graftwork.testing.base import Contract


class MediaContract(Contract):
    """Define two fixtures.

    `checkpoint` is the path of a model that it serves, with its tokenizer. `images` holds the bytes
    of two image files or more, which differ in their pixels.
    """

    kind = "media"

    @pytest.fixture
    def processor(self, checkpoint: str) -> MediaProcessor:
        """For `checkpoint`."""
        setup, source = self.engine_setup, Source(path=checkpoint)
        loader, tokenizer = (setup.choose(k, subject=checkpoint) for k in ("loader", "tokenizer"))
        context = MediaContext(
            config=setup.build(loader, LoaderContext(source=source)).config(),
            tokenizer=setup.build(tokenizer, TokenizerContext(source=source)),
        )
        processor: MediaProcessor = self.build(context)
        return processor

    def test_gives_bytes_and_tokens_for_each_image(
        self, processor: MediaProcessor, images: Sequence[bytes]
    ) -> None:
        prepared = _prepare(processor, images)
        assert len(prepared) == len(images) > 1
        for image in prepared:
            assert image.pixels.dtype == np.uint8
            assert processor.placeholder_id in image.token_ids
            assert all(0 <= id_ < processor.context.config.vocab_size for id_ in image.token_ids)
        assert len(set(map(_contents, prepared))) == len(images)

    def test_an_image_is_the_same_on_any_thread_and_in_any_company(
        self, processor: MediaProcessor, images: Sequence[bytes]
    ) -> None:
        together = _prepare(processor, images)
        expected = list(map(_contents, copy.deepcopy(together)))
        with ThreadPoolExecutor(4) as pool:
            alone = pool.map(lambda image: _prepare(processor, [image])[0], [*images] * 3)
            assert list(map(_contents, alone)) == expected * 3
        assert list(map(_contents, together)) == expected, "An earlier result has been changed."

    def test_refuses_what_is_no_image(
        self, processor: MediaProcessor, images: Sequence[bytes]
    ) -> None:
        cut = images[0][: len(images[0]) // 2]
        spoilt: list[Any] = [
            cut,
            b"",
            b"text",
            "",
            "\0",
            "\ud800",
            "data:",
            "http://",
            7,
            None,
            {},
            [cut],
        ]
        for value in spoilt:
            with pytest.raises(RequestError):
                _prepare(processor, [images[0], value])

    def test_reads_no_file_for_a_remote_caller(
        self, processor: MediaProcessor, images: Sequence[bytes], tmp_path: Path
    ) -> None:
        file = tmp_path / "private.png"
        file.write_bytes(images[0])
        for name in (str(file), file.as_uri()):
            with pytest.raises(RequestError):
                _prepare(processor, [name])


def _prepare(processor: MediaProcessor, images: Sequence[Any]) -> list[PreparedImage]:
    return list(processor.prepare(MediaRequest(images=images, is_remote=True)))


def _contents(image: PreparedImage) -> object:
    return tuple(image.token_ids), image.pixels.shape, image.pixels.tobytes()
