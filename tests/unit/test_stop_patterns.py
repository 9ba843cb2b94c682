"""Stop patterns against Python's `re`, and their bounds."""

import random
import re

import pytest

from graftwork.api import RequestError
from graftwork_text_incremental import patterns
from graftwork_text_incremental.stops import StopWatcher

PATTERNS = [r"ab+c", r"\bab\b", r"a\B", r"(?<=b)c", r"(?m)^c", r"a[$\]b]c", r"(ab|c) \1", r"b\n$"]


def expected(pattern, text):
    """The text before the match in the shortest prefix that has one."""
    for end in range(1, len(text) + 1):
        if found := re.search(pattern, text[:end]):
            return text[: found.start()], pattern
    return text, None


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_pattern_stops_where_it_first_matches(pattern):
    rng = random.Random(0)
    for _ in range(150):
        text = "".join(rng.choices("aabbc \n", k=20))
        watcher, shown = StopWatcher([], [pattern], keep=False), ""
        for count, character in enumerate(text, 1):
            piece, matched = watcher.push(character, final=count == len(text))
            shown += piece
            if matched:
                break
        assert (shown, matched) == expected(pattern, text), text


@pytest.mark.parametrize("pattern", ["x" * 1001, "(a{200}){200}", "(?x)a b", "[[:alpha:]]", "a**"])
def test_patterns_past_the_bounds_are_refused(pattern):
    with pytest.raises(RequestError, match="stop_regex"):
        StopWatcher([], [pattern], keep=False)


def test_a_pattern_that_backtracks_without_end_is_given_up(monkeypatch):
    monkeypatch.setattr(patterns, "MAX_SECONDS", 0.02)
    watcher = StopWatcher([], [r"(a|aa)+\1\d"], keep=False)
    with pytest.raises(RequestError, match="stop_regex"):
        watcher.push("a" * 200 + "!", final=False)
