"""Drafts copied from earlier in the same request."""

from collections.abc import Iterator
from dataclasses import dataclass

from graftwork.api import Provider, hookimpl, option


@dataclass(frozen=True)
class NgramOptions:
    """Speculation by NGRAM."""

    speculative_ngram_min_match_window_size: int = option(
        2, "How many of the last tokens must have come before, for a draft.", minimum=1
    )
    speculative_ngram_max_match_window_size: int = option(
        12, "How many of them are compared, to choose among such places.", minimum=1, maximum=256
    )


@hookimpl
def graftwork_proposers() -> Iterator[Provider]:
    yield Provider(
        "NGRAM",
        "graftwork_speculative_ngram.proposer:NgramProposer",
        summary="Repeats what followed the last tokens before; needs no model",
        aliases=("ngram",),
        options=NgramOptions,
    )
