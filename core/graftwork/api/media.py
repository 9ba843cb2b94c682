"""The contracts for images: a processor in the front end, and an encoder in the step loop."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from graftwork.api.providers import Context

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

    from graftwork.api.loading import ModelConfig
    from graftwork.api.text import Tokenizer


@dataclass(frozen=True, kw_only=True)
class MediaContext(Context):
    config: ModelConfig
    tokenizer: Tokenizer | None = None
    """None under `skip_tokenizer_init`."""


@dataclass(frozen=True, kw_only=True)
class MediaRequest:
    images: Sequence[Any]
    """Those of one prompt, as given in `image_data`."""
    is_remote: bool
    """It has come over the network, so this machine's files are not its own."""


@dataclass(frozen=True, kw_only=True, eq=False)
class PreparedImage:
    """All that the model sees of an image. Core hashes both fields for the prefix cache."""

    token_ids: Sequence[int]
    """What replaces the prompt's placeholder. Each placeholder in it takes one embedding."""
    pixels: NDArray[np.uint8]
    """In any shape that the model's `ImageEncoder` takes. Nobody changes it afterwards."""


class MediaProcessor(ABC):
    """Called from several threads at once, never on an event loop. It may block."""

    placeholder_id: int
    """The token that marks an image's place in a prompt."""

    def __init__(self, context: MediaContext) -> None:
        self.context = context

    @abstractmethod
    def prepare(self, request: MediaRequest) -> Iterator[PreparedImage]:
        """Yield each image, or raise `RequestError`. Core stops once the prompt is too long."""


class ImageEncoder(ABC):
    """A model's vision tower. It runs outside recorded steps, but must not wait for the device.

    Every rank has one. Those of a pipeline's later stages never `encode`, and so need no weights.
    """

    width: int
    """That of an embedding."""
    largest_shape: Sequence[int]
    """That of the pixels which take the most memory to encode."""
    num_axes: int = 0
    """Unless zero, the model gets `Batch.coordinates` of so many axes."""

    @abstractmethod
    def encode(self, pixels: Tensor) -> Tensor:
        """From a `PreparedImage`'s pixels, `[placeholders, width]` in the model's dtype."""

    def coordinates(self, shape: Sequence[int]) -> NDArray[np.int64]:
        """`[num_axes, placeholders]`, from zero, for an image whose placeholders are adjacent.

        The text after it goes on from the greatest of them.
        """
        raise NotImplementedError
