"""Builds a step's masks on the host, while the device runs its forward pass."""

import logging
import time
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from graftwork.api import Platform, Sampler, name_failure
from graftwork.api.grammar import Matcher
from graftwork.runner.grammars.guide import Guide
from graftwork.runner.grammars.library import GrammarLibrary
from graftwork.runner.grammars.vocabulary import Mask
from graftwork.scheduler.plan import Admission
from graftwork.transport.messages import Ending, sendable

logger = logging.getLogger("graftwork")

MAX_MASK_SECONDS = 0.25
"""Every request waits for the slowest mask, so one that takes longer ends its own."""

_BROKEN_OFF = Ending(
    "invalid",
    "The answer can't go on within its grammar. The grammar has a dead end or is too complex "
    "to follow, or a logit processor chose a token that it forbids.",
)


class Masks:
    """A step is sampled after the one before is committed, so the host knows every token."""

    def __init__(self, platform: Platform, sampler: Sampler, library: GrammarLibrary) -> None:
        self._platform = platform
        self._sampler = sampler
        self._library = library
        self._guides: dict[int, Guide] = {}
        """By row, as are the failures."""
        self._failures: dict[int, Ending] = {}
        self._buffer: Mask = np.empty((0, 0), np.int32)

    def __contains__(self, row: int) -> bool:
        return row in self._guides or row in self._failures

    def rehearse(self, logits: Tensor) -> None:
        """Have the kernel compiled now, rather than while requests wait."""
        masks = self._platform.upload(self._library.vocabulary.empty_mask()[None])
        self._sampler.mask(logits, self._platform.upload(np.array([0])), masks)

    def admit(self, admission: Admission) -> None:
        self._guides.pop(row := admission.row, None)
        self._failures.pop(row, None)
        if not admission.guided_id:
            return
        try:
            self._guides[row] = self._library.new_guide(admission.guided_id)
        except Exception as error:
            self._fail(row, error)
        for token_id in admission.output_ids:
            self._advance(row, token_id)

    def apply(self, logits: Tensor, rows: Sequence[int]) -> None:
        if not (guides := self._guides):
            return
        masked = {i: row for i, row in enumerate(rows) if row in guides and not guides[row].is_free}
        if not masked:
            return
        owners, own = list(masked.values()), [guides[row] for row in masked.values()]
        rivals = {i: guide.rival for i, guide in enumerate(own) if guide.rival}
        if len(self._buffer) < (count := len(own) + len(rivals)):
            words = self._library.vocabulary.num_words
            self._buffer = np.empty((len(rows) + len(rivals), words), np.int32)
        masks = self._buffer[:count]
        self._fill([*own, *rivals.values()], owners + [owners[i] for i in rivals], masks)
        for place, index in enumerate(rivals, len(own)):
            masks[index] |= masks[place]
        upload = self._platform.upload
        self._sampler.mask(logits, upload(np.array(list(masked))), upload(masks[: len(own)]))

    def observe(self, rows: Sequence[int], token_ids: Sequence[int]) -> dict[int, Ending]:
        """Take the tokens drawn, and tell which requests have failed, by index in `rows`."""
        if not (self._guides or self._failures):
            return {}
        for row, token_id in zip(rows, token_ids, strict=True):
            self._advance(row, token_id)
        failures = self._failures
        return {i: failures.pop(row) for i, row in enumerate(rows) if row in failures}

    def _advance(self, row: int, token_id: int) -> None:
        if not (earlier := self._guides.pop(row, None)):
            return
        try:
            if not (guide := earlier.after(token_id)):
                self._fail(row, None)
            elif not guide.has_ended:
                self._guides[row] = guide
        except Exception as error:
            self._fail(row, error)

    def _fill(self, guides: list[Guide], rows: list[int], masks: Mask) -> None:
        matchers = {i: matcher for i, guide in enumerate(guides) if (matcher := guide.matcher)}
        if matchers and not self._fill_together(matchers, masks):
            self._fill_singly(matchers, rows, masks)
        for guide, mask in zip(guides, masks, strict=True):
            guide.finish_mask(mask)

    def _fill_together(self, matchers: dict[int, Matcher], masks: Mask) -> bool:
        started = time.monotonic()
        try:
            self._library.backend.fill_masks(matchers, masks)
        except Exception:
            return False
        return time.monotonic() - started < MAX_MASK_SECONDS

    def _fill_singly(self, matchers: dict[int, Matcher], rows: list[int], masks: Mask) -> None:
        """Find which are broken or slow. A busy machine adds nothing to a thread's own time."""
        for index, matcher in matchers.items():
            started = time.thread_time()
            try:
                matcher.fill_mask(masks[index])
            except Exception as error:
                masks[index] = -1
                self._fail(rows[index], error)
            if time.thread_time() - started > MAX_MASK_SECONDS:
                self._fail(rows[index], None)

    def _fail(self, row: int, error: Exception | None) -> None:
        self._guides.pop(row, None)
        self._failures[row] = _BROKEN_OFF
        if error:
            logger.warning("The grammar backend has failed on a request.", exc_info=error)
            message = f"The grammar failed with {name_failure(error)}: {error}"
            self._failures[row] = Ending("error", sendable(message))
