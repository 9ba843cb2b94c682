"""The contract for holding output to a grammar.

A mask is int32 `[ceil(vocab / 32)]`: bit `id % 32` of word `id // 32` is set if `id` may come next.
"""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from graftwork.api.providers import Context, Provider

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

GrammarKind = Literal["json_schema", "regex", "ebnf", "structural_tag"]


@dataclass(frozen=True)
class Grammar:
    """Its size is bounded. Its JSON, if it is JSON, is well formed and its references resolve.

    `ebnf` is GBNF with a rule `root`. A `structural_tag` is an object with all of `structures`
    (each with `begin`, `schema` and `end`), `triggers`, `at_least_one` and `stop_after_first`.
    Each `begin` starts with exactly one trigger, and each trigger starts some `begin`.
    For a backend with `TAG_FORMATS` it may instead have a `format`, as XGrammar defines that, of
    which only the schemas have been checked.
    """

    kind: GrammarKind
    text: str

    def schemas(self) -> list[Any]:
        """The JSON schemas in it."""
        if parts := self.formats():
            return [part["json_schema"] for part in parts if "json_schema" in part]
        if self.kind == "structural_tag":
            return [structure["schema"] for structure in json.loads(self.text)["structures"]]
        return [json.loads(self.text)] if self.kind == "json_schema" else []

    def formats(self) -> list[dict[str, Any]]:
        """A structural tag's `format`, if it has one, and then each format within that one."""
        found = []
        values = [json.loads(self.text).get("format")] if self.kind == "structural_tag" else []
        for value in values:
            if isinstance(value, dict):
                found.append(value)
                values += (part for name, part in value.items() if name != "json_schema")
            elif isinstance(value, list):
                values += value
        return found


@dataclass(frozen=True, kw_only=True)
class GrammarProvider(Provider):
    """A grammar backend that can tell, without its library, what it would not enforce."""

    objection: Callable[[Grammar], str | None] = lambda _: None
    """What it can't enforce in a grammar, as a phrase such as `the keyword not at #/items`."""


@dataclass(frozen=True, kw_only=True)
class GrammarContext(Context):
    tokens: Sequence[bytes]
    """The text of each of the model's ids. An empty one is never allowed, `end_token_id` aside."""
    end_token_id: int
    """Allowed exactly where the text so far is complete. Its entry in `tokens` is empty."""
    max_whitespace: int
    """The longest run of whitespace between two tokens of JSON."""
    whitespace_pattern: str | None = None
    """A regular expression for such a run, in the place of that. Needs `WHITESPACE_PATTERNS`."""


class Matcher(ABC):
    """One request's place in a grammar. Used on the step loop's thread alone."""

    @abstractmethod
    def fill_mask(self, mask: NDArray[np.int32]) -> None:
        """Overwrite the contiguous `mask`. Not called once the end token has been taken."""

    @abstractmethod
    def advance(self, token_id: int) -> bool:
        """Take a token. After False, for one that isn't allowed, the matcher is discarded."""

    def rollback(self, num_tokens: int) -> None:
        """Undo the last calls of `advance`: any number, the end token's included.

        Only for a backend with `ROLLBACK`. Core verifies drafts without it.
        """
        raise NotImplementedError(f"{type(self).__name__} can't roll back.")


class GrammarBackend(ABC):
    """Built twice: in the step loop's process, and in one that forks for each `compile`.

    So its constructor must start no threads.
    """

    def __init__(self, context: GrammarContext) -> None:
        self.context = context

    @abstractmethod
    def compile(self, grammar: Grammar) -> bytes:
        """Do all the work that may be slow, crash or fail. Any exception refuses the grammar."""

    @abstractmethod
    def load(self, compiled: bytes) -> Callable[[], Matcher]:
        """Turn the result of `compile` into a cheap maker of new matchers.

        Runs on several threads beside the step loop, so it should hold the GIL only briefly.
        """

    def fill_masks(self, matchers: Mapping[int, Matcher], masks: NDArray[np.int32]) -> None:
        """Fill a row of the contiguous `masks` for each of `matchers`, by index."""
        for index, matcher in matchers.items():
            matcher.fill_mask(masks[index])
