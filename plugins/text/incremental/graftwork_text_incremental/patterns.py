"""Stop patterns, within bounds on memory and time: one thread serves every request's stream."""

import re
import time
from collections.abc import Sequence
from re import _parser  # type: ignore[attr-defined]
from typing import Any

import regex  # type: ignore[import-untyped]

from graftwork.api import RequestError

MAX_LENGTH = 1000
MAX_EXPANSION = 10_000
MAX_SECONDS = 0.25
"""Matching time that a request may use at once."""
SECONDS_PER_TOKEN = 0.001
"""How much of that it earns back with each token."""

_POSIX_CLASS = re.compile(r"\[:\^?\w[^\]]*:\]")
_EDGE = re.compile(r"(?P<edge>\\[bBzZ]|\$)|\\.|\[\^?\]?(?:\\.|[^\]\\])*\]", re.DOTALL)
"""Finds the assertions that read the next character, passing over other escapes and sets."""


class StopPatterns:
    def __init__(self, patterns: Sequence[str]) -> None:
        self._seconds_left = MAX_SECONDS
        self._compiled = {
            pattern: _compile(pattern, f"stop_regex[{index}]")
            for index, pattern in enumerate(patterns)
        }
        if any(not found.partial for _, found in self.search("", 0)):
            raise RequestError("A stop_regex matches the empty text, so it would stop at once.")

    def search(self, text: str, start: int) -> list[tuple[str, Any]]:
        """Each pattern's first match or, failing that, the first that the text's end cuts short."""
        self._seconds_left = min(self._seconds_left + SECONDS_PER_TOKEN, MAX_SECONDS)
        results = []
        for pattern, (whole, cut_short) in self._compiled.items():
            found = self._timed(whole, text, start, partial=False)
            if found := found or self._timed(cut_short, text, start, partial=True):
                results.append((pattern, found))
        return results

    def _timed(self, compiled: Any, text: str, start: int, *, partial: bool) -> Any:
        began = time.thread_time()
        try:
            found = compiled.search(
                text, start, partial=partial, concurrent=False, timeout=MAX_SECONDS
            )
            self._seconds_left -= time.thread_time() - began
            if self._seconds_left > 0:
                return found
        except (TimeoutError, MemoryError):
            pass
        raise RequestError(
            "stop_regex takes too long to match. Avoid nested repeats and a leading `.*`."
        )


def _compile(pattern: str, name: str) -> tuple[Any, Any]:
    """The pattern, and its form for partial matching."""
    if len(pattern) > MAX_LENGTH:
        raise RequestError(f"{name} has {len(pattern)} characters. The limit is {MAX_LENGTH}.")
    try:
        # `regex` reads these two differently from `re`, whose parser measures the pattern.
        if _POSIX_CLASS.search(pattern):
            raise ValueError("POSIX classes are not supported")
        parsed = _parser.parse(pattern)
        _refuse_verbose(parsed.state.flags)
        if _expansion(parsed) > MAX_EXPANSION:
            raise ValueError(f"its repeats spell out more than {MAX_EXPANSION} items")
        return (
            regex.compile(pattern, regex.VERSION0, cache_pattern=False),
            regex.compile(_EDGE.sub(_await_next, pattern), regex.VERSION0, cache_pattern=False),
        )
    except (re.error, regex.error, ValueError, OverflowError, RecursionError) as error:
        raise RequestError(f"{name} can't be used: {error!s:.200}.") from None


def _await_next(found: re.Match[str]) -> str:
    """At the text's end `regex` would judge an edge for good, though more text may change it."""
    return r"(?=[\s\S])" + found[0] if found["edge"] else found[0]


def _expansion(node: Any) -> int:
    """A bound on the compiled size, as `regex` writes out a repeat's required copies."""
    match node:
        case (_parser.MAX_REPEAT | _parser.MIN_REPEAT | _parser.POSSESSIVE_REPEAT, (low, _, body)):
            return int(low + 1) * _expansion(body)
        case (_parser.SUBPATTERN, (_, flags, _, body)):
            _refuse_verbose(flags)
            return 1 + _expansion(body)
        case _parser.SubPattern() | tuple() | list():
            return max(1, sum(map(_expansion, node)))
    return 0


def _refuse_verbose(flags: int) -> None:
    if flags & re.VERBOSE:
        raise ValueError("the verbose flag is not supported")
