"""What calls that generate and calls that pool share."""

import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from graftwork.api import Detokenizer, RequestError, Tokenizer
from graftwork.frontend.intake.arguments import Arguments, PromptOptions
from graftwork.frontend.intake.grammars import GrammarMenu
from graftwork.frontend.intake.images import Images
from graftwork.frontend.intake.pairing import Pairing
from graftwork.frontend.intake.pinning import Pinning
from graftwork.frontend.intake.processors import ProcessorMenu
from graftwork.frontend.jobs import Sample
from graftwork.frontend.parsers import Parsers
from graftwork.registry.building import naming_failures
from graftwork.registry.settings import FrontendOptions
from graftwork.transport.messages import Limits

PORTION_TOKENS = 32768
"""Prompt tokens that are sent together: about a millisecond here, and more than a step reads."""


@dataclass(frozen=True, kw_only=True)
class Intake:
    """Used from many threads at once."""

    limits: Limits
    eos_token_ids: frozenset[int]
    tokenizer: Tokenizer | None
    detokenizer: Detokenizer | None
    parsers: Parsers
    options: FrontendOptions
    preferred_params: Mapping[str, Any]
    processors: ProcessorMenu
    grammars: GrammarMenu
    images: Images
    pinning: Pinning
    pairing: Pairing
    has_priorities: bool
    takes_adapters: bool
    seeds: random.Random

    def check_priority(self, options: PromptOptions) -> None:
        if options.priority is not None and not self.has_priorities:
            raise RequestError("priority needs an engine with enable_priority_scheduling.")


def in_portions(samples: Iterable[Sample]) -> Iterator[list[Sample]]:
    """A call's requests, a few steps' worth at a time, so that the first can start early."""
    portion: list[Sample] = []
    size = 0
    with naming_failures("Preparing the request"):
        for sample in samples:
            if size >= PORTION_TOKENS:
                yield portion
                portion, size = [], 0
            portion.append(sample)
            size += sample.prompt_tokens
    yield portion


@contextmanager
def blame(place: int, arguments: Arguments) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        if len(arguments.prompts) == 1:
            raise
        raise RequestError(f"Item {place} of the batch: {error}") from None
