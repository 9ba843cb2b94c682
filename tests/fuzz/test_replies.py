"""Whatever a model writes is read, and read alike however it is split into tokens."""

import re
from contextlib import suppress

import pytest

from graftwork.api import RequestError
from graftwork.api.parsers import PieceKind, Thinking, Tool
from graftwork.frontend.parsers import Parsers
from graftwork.registry import Setup
from graftwork.testing.parsers import parse
from graftwork_text_incremental.stops import StopWatcher
from graftwork_text_parsers.formats import REASONING_FORMATS
from tests.fuzz.mutations import FRAGMENTS, split, spoil, spoil_data, trying
from tests.support.tool_formats import FORMS

PARAMETERS = {
    "properties": {
        "s": {"type": "string"},
        "n": {"anyOf": [{"type": ["integer", "null"]}, {"$ref": "#/$defs/Unit"}]},
    },
    "$defs": {"Unit": {"enum": ["1", 2.5]}},
}
CALLS = [("f", {"s": "a\n'é\"", "n": -12, "x": [{"y": None}, 1.5]}), ("g", {})]
PATTERNS = [r"(?i)a{2,3}?b|\bc$", r"(?P<x>[^a\]-c])\s+(?P=x)", r"(?<=b)(?:\d|\u00e9)*+\.(?!a)"]
PATTERN_PARTS = [*"()[]{}|*+?^$.\\-,019", "(?", "(?<", "(?#", r"\N{", r"\x", r"\1", "(?(1)", "(?a)"]


@pytest.fixture(scope="module")
def parsers():
    return Parsers(Setup({}), None)


def test_tool_calls(rng, parsers):
    for form, write in FORMS.items():
        parser, sound = parsers.tool_named(form.split()[0]), f"Well. {write(CALLS)} So."
        for _ in range(15):
            text = spoil(rng, sound, [*FRAGMENTS, *parser.markers])
            tools = [Tool(name=name, parameters=spoil_data(rng, PARAMETERS)) for name in "fg"]
            with trying((form, text, tools)):
                pieces = parse(parser.open(tools), [text])
                assert parse(parser.open(tools), split(rng, text)) == pieces
                assert all(piece.text.encode() for piece in pieces)
                assert {piece.text for piece in pieces if piece.kind == PieceKind.CALL} <= {*"fg"}
                kinds = "".join(piece.kind[0] for piece in pieces)
                assert re.fullmatch("(t|ca)*", kinds), "each call has its arguments next"


def test_thinking(rng, parsers):
    for name, row in REASONING_FORMATS.items():
        parser, markers = parsers.reasoning_named(name), [row.start, row.end, row.answer]
        for _ in range(20):
            text = spoil(rng, f"{row.start}\n§§ {row.end}\n{row.answer}§", FRAGMENTS + 9 * markers)
            state = rng.choice([*Thinking, parser.state_after(f"<|assistant|>{text}")])
            with trying((name, state, text)):
                pieces = parse(parser.open(state), [text])
                assert parse(parser.open(state), split(rng, text)) == pieces
                assert sum(piece.text.count("§") for piece in pieces) == text.count("§")


def watch(watcher, parts):
    shown = ""
    for count, part in enumerate(parts, 1):
        piece, matched = watcher.push(part, final=count == len(parts))
        shown += piece
        if matched:
            break
    return shown, matched


def test_stop_strings(rng):
    for _ in range(300):
        text, *stops = ("".join(rng.choices("aab", k=k)) for k in (20, 5, rng.randint(1, 6)))
        parts = split(rng, text)
        prefixes = ("".join(parts[:count]) for count in range(1, len(parts) + 1))
        seen = next((prefix for prefix in prefixes if any(s in prefix for s in stops)), text)
        end = min((seen.index(stop) for stop in stops if stop in seen), default=len(text))
        with trying((stops, parts)):
            assert watch(StopWatcher(stops, [], keep=False), parts)[0] == text[:end]


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_stop_patterns(rng):
    for _ in range(200):
        pattern = spoil(rng, rng.choice(PATTERNS), PATTERN_PARTS)
        text = "".join(rng.choices("aabcd 1é.\n", k=30))
        with trying((pattern, text), RequestError):
            shown, matched = watch(StopWatcher([], [pattern], keep=False), split(rng, text))
            assert text.startswith(shown)
            with suppress(re.error):  # Python's own can't look behind by a varying length.
                assert matched or (shown == text and not re.search(pattern, text))
