"""A logit processor that marks generated text, and the detector that finds the mark.

A secret key and the token before each draw pick half of the vocabulary, the green tokens, whose
logits are raised. Other text is green half of the time, so counting tells the two apart. That takes
the key and the tokenizer, but neither the model nor the prompt.
"""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from graftwork.api import (
    ConfigurationError,
    IncomingRequest,
    LogitBatch,
    LogitProcessor,
    Middleware,
    Provider,
    RequestError,
    hookimpl,
    option,
)

THRESHOLD = 4.0
"""Unmarked text scores above this about once in 30,000 times."""


@dataclass(frozen=True)
class WatermarkOptions:
    """Watermarking."""

    # An option whose name ends in `_key` is hidden from /server_info.
    watermark_key: str = option("", "The secret that the detector needs too.")
    watermark_bias: float = option(2.0, "More is easier to detect, and alters more.", minimum=0)
    watermark_all: bool = option(False, "Mark every request, not only those that ask for it.")

    def __post_init__(self) -> None:
        if self.watermark_all and not self.watermark_key:
            raise ConfigurationError("watermark_all needs a watermark_key.")


@hookimpl
def graftwork_logit_processors() -> Iterator[Provider]:
    yield Provider("watermark", Watermark, summary="Favours green tokens", options=WatermarkOptions)


@hookimpl
def graftwork_middleware() -> Iterator[Provider]:
    yield Provider(
        "watermark",
        MarkAll,
        summary="Adds the watermark to every request",
        options=WatermarkOptions,
        selected_by="watermark_all",
    )


class Watermark(LogitProcessor):
    def process(self, batch: LogitBatch) -> Tensor:
        options, size = self.context.options, self.context.vocab_size
        if not options.watermark_key:
            raise RequestError("It needs an engine with a watermark_key.")
        previous = [(r.output_ids or r.origin_input_ids)[-1] for r in batch.requests]
        green = np.stack([green_after(id_, options.watermark_key, size) for id_ in previous])
        return batch.logits.add_(self.context.platform.upload(green), alpha=options.watermark_bias)


class MarkAll(Middleware):
    def process(self, request: IncomingRequest) -> IncomingRequest:
        # Last, so that no processor of the caller's can undo it.
        others = [name for name in request.logit_processors if name != "watermark"]
        return replace(request, logit_processors=[*others, "watermark"])


def green_after(previous: int, key: str, count: int) -> NDArray[np.uint8]:
    """A one for each green id below `count`. A hash, unlike a generator, is the same everywhere."""
    stream = hashlib.shake_256(f"{previous} {key}".encode()).digest(math.ceil(count / 8))
    return np.unpackbits(np.frombuffer(stream, np.uint8), count=count)


def score(token_ids: Sequence[int], key: str) -> float:
    """How many standard deviations greener than chance the text is. Compare with `THRESHOLD`."""
    # A repeated pair is no further evidence, and would make a repetitive text look marked.
    pairs = set(pairwise(token_ids))
    hits = sum(int(green_after(previous, key, id_ + 1)[id_]) for previous, id_ in pairs)
    return (2 * hits - len(pairs)) / math.sqrt(len(pairs) or 1)
