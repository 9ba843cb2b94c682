"""Encodes images as chunks reach them, and stages what the model needs in fixed buffers."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor

from graftwork.api import ImageEmbeddings, ImageEncoder, ModelContext, Platform
from graftwork.runner.sizing import Sizes
from graftwork.scheduler.plan import StepPlan
from graftwork.transport.messages import ImageSpec

KEPT_EMBEDDINGS = 32768
"""They serve an image's later chunks, and the few of its tokens that follow a hit's last page."""


class ImageStage:
    """Only a pipeline's first stage embeds tokens, but all need the coordinates."""

    def __init__(
        self, platform: Platform, encoder: ImageEncoder, context: ModelContext, sizes: Sizes
    ) -> None:
        embeds = context.stage.is_first
        self._embeddings = _Embeddings(platform, encoder, context.dtype, sizes) if embeds else None
        self._coordinates = _Coordinates(platform, encoder, sizes) if encoder.num_axes else None

    def write(self, plan: StepPlan, size: int) -> None:
        if self._coordinates:
            self._coordinates.write(plan, size)
        if self._embeddings:
            self._embeddings.write(plan)

    def read(self, size: int) -> tuple[ImageEmbeddings | None, Tensor | None]:
        """A `Batch`'s `images` and `coordinates`, for a step written with this `size`."""
        return (
            self._embeddings.read(size) if self._embeddings else None,
            self._coordinates.buffer[:size] if self._coordinates else None,
        )

    def forget(self) -> None:
        """Drop every embedding, as the weights change or the memory is wanted."""
        if self._embeddings:
            self._embeddings.kept.clear()

    def at_most_memory(self) -> AbstractContextManager[None]:
        return self._embeddings.at_most_memory() if self._embeddings else nullcontext()


class _Embeddings:
    def __init__(
        self, platform: Platform, encoder: ImageEncoder, dtype: torch.dtype, sizes: Sizes
    ) -> None:
        self._platform = platform
        self._encoder = encoder
        self._values = torch.zeros(
            sizes.max_tokens, encoder.width, dtype=dtype, device=platform.device
        )
        self._mask = torch.zeros(sizes.max_tokens, 1, dtype=torch.bool, device=platform.device)
        self._is_masked = False
        self._has_chunks = False
        self._unread: dict[int, tuple[ImageSpec, ...]] = {}
        """By row, until its chunks have passed them."""
        self.kept: OrderedDict[bytes, Tensor] = OrderedDict()

    def write(self, plan: StepPlan) -> None:
        for admission in plan.admissions:
            self._unread[admission.row] = admission.images
        self._has_chunks = bool(plan.chunks)
        if self._has_chunks and self._is_masked:
            self._mask.zero_()
            self._is_masked = False
        offset = len(plan.rows)
        for chunk in plan.chunks:
            end = chunk.start + chunk.num_tokens
            images = self._unread[chunk.row]
            for image in images:
                self._place(image, chunk.start, end, offset)
            self._unread[chunk.row] = tuple(i for i in images if _positions(i)[-1] >= end)
            offset += chunk.num_tokens

    def read(self, size: int) -> ImageEmbeddings | None:
        return ImageEmbeddings(self._values[:size], self._mask[:size]) if self._has_chunks else None

    @contextmanager
    def at_most_memory(self) -> Iterator[None]:
        """Encode the largest image beside all that may be kept, and hold both for the block."""
        held = [self._values.new_empty(KEPT_EMBEDDINGS, self._encoder.width)]
        pixels = self._values.new_zeros(tuple(self._encoder.largest_shape), dtype=torch.uint8)
        held.append(self._encoder.encode(pixels))
        yield

    def _place(self, image: ImageSpec, start: int, end: int, offset: int) -> None:
        """Stage the part of `image` in a chunk that begins at the batch's token `offset`."""
        positions = _positions(image)
        first, last = np.searchsorted(positions, (start, end)).tolist()
        if first < last:
            tokens = self._platform.upload(positions[first:last].astype(np.int64) + offset - start)
            self._is_masked = True
            self._values.index_copy_(0, tokens, self._of(image)[first:last])
            self._mask.index_fill_(0, tokens, True)

    def _of(self, image: ImageSpec) -> Tensor:
        kept = self.kept
        if image.digest not in kept:
            excess = len(_positions(image)) + sum(map(len, kept.values())) - KEPT_EMBEDDINGS
            while kept and excess > 0:
                excess -= len(kept.popitem(last=False)[1])
            pixels = np.frombuffer(image.pixels.data, np.uint8).reshape(image.shape)
            kept[image.digest] = self._encoder.encode(self._platform.upload(pixels))
        kept.move_to_end(image.digest)
        return kept[image.digest]


class _Coordinates:
    """Each token's place on several axes. Text counts on all alike, and images lie across them."""

    def __init__(self, platform: Platform, encoder: ImageEncoder, sizes: Sizes) -> None:
        self._platform = platform
        self._encoder = encoder
        shape = (sizes.max_tokens, encoder.num_axes)
        self.buffer = torch.zeros(shape, dtype=torch.int64, device=platform.device)
        self._heads: dict[int, np.ndarray] = {}
        """By row, those of its tokens up to the end of its last image."""
        self._lags = np.zeros(sizes.max_requests, np.int64)
        """By how much the coordinates of all later tokens trail their positions."""

    def write(self, plan: StepPlan, size: int) -> None:
        for admission in plan.admissions:
            self._lay_out(admission.row, admission.images)
        staged = np.zeros((size, self._encoder.num_axes), np.int64)
        end = len(plan.rows)
        staged[:end] = (plan.positions - self._lags[plan.rows])[:, None]
        for chunk in plan.chunks:
            start, end = end, end + chunk.num_tokens
            first = chunk.start - self._lags[chunk.row]
            staged[start:end] = np.arange(first, first + chunk.num_tokens)[:, None]
            head = self._heads[chunk.row][chunk.start : chunk.start + chunk.num_tokens]
            staged[start : start + len(head)] = head
        self._platform.upload(staged, self.buffer[:size])

    def _lay_out(self, row: int, images: Sequence[ImageSpec]) -> None:
        length = _positions(images[-1])[-1] + 1 if images else 0
        head = np.empty((length, self._encoder.num_axes), np.int64)
        end = lag = 0
        for image in images:
            start, own = int(_positions(image)[0]), self._encoder.coordinates(image.shape).T
            head[end:start] = np.arange(end - lag, start - lag)[:, None]
            end = start + len(own)
            head[start:end] = own + start - lag
            lag += len(own) - int(own.max()) - 1
        self._heads[row], self._lags[row] = head, lag


def _positions(image: ImageSpec) -> np.ndarray:
    return np.frombuffer(image.positions, np.int32)
