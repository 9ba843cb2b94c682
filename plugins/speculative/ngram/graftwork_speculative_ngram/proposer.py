"""Finds where a request's last tokens came before, and drafts what followed them there."""

from array import array
from collections.abc import Sequence
from itertools import cycle, islice

from graftwork.api import ConfigurationError, DraftRequest, Drafts, Proposer, ProposerContext
from graftwork_speculative_ngram import NgramOptions


class NgramProposer(Proposer):
    """It keeps no index, so requests that it isn't asked about cost nothing."""

    def __init__(self, context: ProposerContext) -> None:
        super().__init__(context)
        options: NgramOptions = context.options
        self._shortest = options.speculative_ngram_min_match_window_size
        self._longest = options.speculative_ngram_max_match_window_size
        if self._shortest > self._longest:
            raise ConfigurationError(
                f"speculative_ngram_min_match_window_size is {self._shortest}, which is above "
                f"speculative_ngram_max_match_window_size, {self._longest}. Change either."
            )

    def propose(self, requests: Sequence[DraftRequest]) -> Drafts:
        chains = [self._chain(request.token_ids, request.max_drafts) for request in requests]
        token_ids = [token_id for chain in chains for token_id in chain]
        return Drafts(counts=list(map(len, chains)), token_ids=token_ids)

    def _chain(self, token_ids: "array[int]", most: int) -> list[int]:
        """From the latest of the longest matches. A short match is less sure, and drafts less."""
        text, width = token_ids.tobytes(), token_ids.itemsize
        end, matched = len(token_ids) - 1, 0
        for size in range(self._shortest, min(self._longest, end) + 1):
            # A longer match is a shorter one too, so it ends no later.
            if (found := _last_end(text, text[-size * width :], end, width)) is None:
                break
            end, matched = found, size
        count = most if matched == self._longest else min(most, matched)
        # What runs into the end of the text is a loop, and goes round again.
        return list(islice(cycle(token_ids[end : end + count]), count))


def _last_end(text: bytes, pattern: bytes, limit: int, width: int) -> int | None:
    """In tokens of `width` bytes: where the last match ends that does so by `limit`."""
    stop = limit * width
    while (start := text.rfind(pattern, 0, stop)) >= 0:
        if start % width == 0:
            return (start + len(pattern)) // width
        stop = start + len(pattern) - 1
    return None
