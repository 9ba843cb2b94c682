"""Watches a growing text for stops."""

from collections.abc import Sequence
from typing import NamedTuple

from graftwork.api import RequestError
from graftwork_text_incremental.patterns import StopPatterns


class Match(NamedTuple):
    """The least one wins: the earliest, and of those the shortest."""

    start: int
    end: int
    stop: str


class StopWatcher:
    def __init__(self, strings: Sequence[str], patterns: Sequence[str], *, keep: bool) -> None:
        if "" in strings:
            raise RequestError("A stop string can't be empty.")
        self._strings = strings
        self._patterns = StopPatterns(patterns) if patterns else None
        self._keep = keep
        self._text = ""
        self._shown = 0
        """No stop can start before this, whatever follows."""

    def push(self, added: str, *, final: bool) -> tuple[str, str | None]:
        """The text that is now safe to show, and the stop that has matched."""
        start = self._shown
        self._text = text = self._text + added
        matches, safe = self._search(text, start) if added else ([], start)
        if matches:
            match = min(matches)
            return text[start : match.end if self._keep else match.start], match.stop
        self._shown = safe = len(text) if final else safe
        if not self._patterns:  # Only they look behind.
            self._text, self._shown = text[safe:], 0
        return text[start:safe], None

    def _search(self, text: str, start: int) -> tuple[list[Match], int]:
        """The stops that match, and where the first begins that still might."""
        matches, safe = [], len(text)
        for stop in self._strings:
            if (index := text.find(stop, start)) >= 0:
                matches.append(Match(index, index + len(stop), stop))
            else:
                safe = min(safe, _start_of_prefix(stop, text, start))
        for pattern, found in self._patterns.search(text, start) if self._patterns else ():
            if found.partial:
                safe = min(safe, found.start())
            else:
                matches.append(Match(found.start(), found.end(), pattern))
        return matches, safe


def _start_of_prefix(stop: str, text: str, start: int) -> int:
    """Where the longest end of `text` starts that `stop` begins with."""
    index = text.find(stop[0], max(start, len(text) - len(stop)))
    while index >= 0 and not stop.startswith(text[index:]):
        index = text.find(stop[0], index + 1)
    return index if index >= 0 else len(text)
