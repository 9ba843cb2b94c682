"""Has a prompt's images prepared, and puts their tokens in the place of its placeholders."""

import asyncio
import contextvars
import hashlib
import logging
from array import array
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from graftwork.api import (
    Caller,
    MediaContext,
    MediaProcessor,
    MediaRequest,
    PreparedImage,
    RequestError,
    Tokenizer,
)
from graftwork.registry import Setup
from graftwork.registry.loading import open_loader
from graftwork.registry.settings import FrontendOptions, ModelOptions
from graftwork.transport.messages import Frame, ImageSpec, Ready

logger = logging.getLogger("graftwork")

T = TypeVar("T")

_THREADS = 8


class Placed(NamedTuple):
    start: int
    image: PreparedImage


class Images:
    """Used from many threads at once."""

    def __init__(self, setup: Setup, ready: Ready, tokenizer: Tokenizer | None) -> None:
        self._architecture = ready.architecture
        self._limits = ready.limits
        self._tokenizer = tokenizer
        self.max_bytes = setup.get(FrontendOptions).max_image_memory_mb << 20
        """A call holds its pixels until it ends, and a small file may be enlarged to megabytes."""
        # Apart from the event loop's threads, so that slow downloads hold up no text.
        self._threads = ThreadPoolExecutor(_THREADS, "graftwork-images")
        self.processor: MediaProcessor | None = None
        if ready.takes_images:
            context = MediaContext(config=open_loader(setup)[1].config(), tokenizer=tokenizer)
            entry = setup.choose("media", subject=ready.architecture)
            self.processor = setup.build(entry, context)
        elif setup.get(ModelOptions).enable_multimodal:
            logger.warning(
                "enable_multimodal has no effect: %s takes no images.", ready.architecture
            )

    async def to_thread(self, work: Callable[..., T], /, *arguments: Any) -> T:
        context = contextvars.copy_context()
        return await asyncio.wrap_future(self._threads.submit(context.run, work, *arguments))

    def expand(self, prompt: "array[int]", sources: Sequence[Any]) -> list[Placed]:
        """Changes `prompt`. An image whose tokens it spells out already keeps those."""
        if self.processor is None:
            if sources:
                raise RequestError(
                    f"Images are not supported by this engine, which runs {self._architecture} "
                    "for text only. Leave out image_data and image parts."
                )
            return []
        placeholder, placed, end = self.processor.placeholder_id, [], 0
        num_places = prompt.count(placeholder)
        mismatch = partial(self._mismatch, placeholder, num_places, len(sources))
        if num_places < len(sources):
            raise mismatch()
        for image in self._prepare(self.processor, sources):
            if placeholder not in prompt[end:]:
                raise mismatch()
            start, tokens = prompt.index(placeholder, end), array("I", image.token_ids)
            spelled = max(start - tokens.index(placeholder), end)
            if num_places > len(sources) and prompt[spelled : spelled + len(tokens)] == tokens:
                start = spelled
            else:
                prompt[start : start + 1] = tokens
            placed.append(Placed(start, image))
            if (end := start + len(tokens)) >= (limit := self._limits.max_request_tokens):
                raise RequestError(
                    f"Image {len(placed)} takes {len(tokens)} tokens and ends at {end}, but a "
                    f"request can hold {limit} with its output. Send fewer or smaller images."
                )
        if placeholder in prompt[end:]:
            raise mismatch()
        return placed

    def _prepare(self, processor: MediaProcessor, given: Sequence[Any]) -> Iterable[PreparedImage]:
        if all(isinstance(source, PreparedImage) for source in given):
            return given
        return processor.prepare(MediaRequest(images=given, is_remote=Caller.current().is_remote))

    def _mismatch(self, placeholder: int, num_places: int, num_images: int) -> RequestError:
        name = f"id {placeholder}"
        if self._tokenizer:
            name = f"{self._tokenizer.decode([placeholder], skip_special_tokens=False)} ({name})"
        advice = (
            "Put one where each image belongs. In a chat, that is the template's job."
            if num_places < num_images
            else "It always stands for an image, so remove it from any text, or add the images."
        )
        return RequestError(
            f"The prompt has the image placeholder {name} {num_places} time(s), but "
            f"{num_images} image(s) came with it. {advice}"
        )


class CallImages:
    """The images of one call. Those that its prompts share are prepared, hashed and sent once."""

    def __init__(self, images: Images) -> None:
        self._images = images
        self._sources: Sequence[Any] = ()
        self._prepared: Sequence[PreparedImage] = ()
        self._contents: dict[PreparedImage, tuple[bytes, Frame]] = {}
        self._num_bytes = 0

    def place(self, prompt: "array[int]", sources: Sequence[Any]) -> tuple[ImageSpec, ...]:
        """Changes `prompt`, as `Images.expand` does."""
        placed = self._images.expand(
            prompt, self._prepared if sources is self._sources else sources
        )
        self._sources, self._prepared = sources, [each.image for each in placed]
        return tuple(self._spec(*each) for each in placed)

    def _spec(self, start: int, image: PreparedImage) -> ImageSpec:
        assert self._images.processor
        tokens = np.array(image.token_ids, np.int32)
        if image not in self._contents:
            self._count(image.pixels.nbytes)
            pixels = np.ascontiguousarray(image.pixels).reshape(-1).data
            digest = hashlib.sha256(repr((len(tokens), image.pixels.shape)).encode())
            digest.update(tokens.data)
            digest.update(pixels)
            self._contents[image] = digest.digest(), Frame(pixels)
        positions = start + np.flatnonzero(tokens == self._images.processor.placeholder_id)
        content_hash, frame = self._contents[image]
        return ImageSpec(
            start=start,
            positions=positions.astype(np.int32).tobytes(),
            digest=content_hash,
            shape=image.pixels.shape,
            pixels=frame,
        )

    def _count(self, num_bytes: int) -> None:
        self._num_bytes += num_bytes
        if self._num_bytes > (limit := self._images.max_bytes):
            raise RequestError(
                f"Resized for the model, the images of this call take over {limit >> 20} MiB. "
                "Split the batch, or raise max_image_memory_mb."
            )
