"""The suite for a `GrammarBackend`. A test is skipped where the provider declares an objection."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest

from graftwork.api import (
    Capability,
    Grammar,
    GrammarBackend,
    GrammarContext,
    GrammarKind,
    GrammarProvider,
    Matcher,
)
from graftwork.testing.base import Contract

TOKENS = [bytes([byte]) for byte in range(256)]
TOKENS += [b"", b"", b"ab", b"abc", b"12", b'{"', b'":', "é".encode(), b"  ", b"ab", b"\xed\xa0"]
END, SURROGATE = 256, 266

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
INTEGERS = {"type": "array", "items": INTEGER}
RECORD = {"type": "object", "properties": {"a": INTEGER}, "required": ["a"]}

# A schema, a text that it allows, and one that slips through if a keyword is skipped.
SCHEMAS: list[tuple[dict[str, Any], str, str]] = [
    (RECORD, '{"a": 1}', "{}"),
    (RECORD | {"required": ["a", "b"]}, '{"a":1,"b":2}', '{"a":1}'),
    (RECORD | {"dependentRequired": {"a": ["b"]}}, '{"a":1,"b":2}', '{"a":1}'),
    ({"type": "object", "maxProperties": 1}, '{"a":1}', '{"a":1,"b":2}'),
    ({"type": "object", "propertyNames": {"pattern": "^a$"}}, '{"a":1}', '{"b":1}'),
    (RECORD | {"propertyNames": STRING}, '{"a":1}', "{}"),
    ({"type": "object", "properties": {'"': INTEGER}}, '{"\\"":1}', '{""":1}'),
    ({"type": "number"}, "1.5", "1."),
    (STRING | {"maxLength": 1}, '"a"', '"\t"'),
    (STRING | {"pattern": "^[é🌍][^é]$"}, '"🌍a"', '"é""'),
    (INTEGER | {"minimum": 3, "exclusiveMaximum": 20}, "19", "20"),
    (INTEGER | {"multipleOf": 3}, "9", "10"),
    (INTEGER | {"multipleOf": 3, "minimum": 0}, "9", "10"),
    (INTEGER | {"multipleOf": 7, "minimum": 0, "maximum": 1000}, "14", "15"),
    (INTEGER | {"not": {"const": 1}}, "2", "1"),
    ({"type": "number", "multipleOf": 0.5}, "1.5", "1.2"),
    ({"minimum": 3}, "4", "1"),
    (STRING | {"maxLength": 2}, '"éé"', '"abc"'),
    (STRING | {"minLength": 1}, '"a"', '"\t"'),
    (STRING | {"pattern": "^a+$", "maxLength": 2}, '"aa"', '"aaa"'),
    (STRING | {"pattern": "^(a|b)\\d$"}, '"a1"', '"a٣"'),
    (STRING | {"pattern": "^[^a]+$"}, '"b"', '"b\nb"'),
    (STRING | {"format": "date"}, '"2024-02-03"', '"today"'),
    (STRING | {"format": "colour"}, '"red"', '"%"'),
    (STRING | {"enum": ["a.b", 'é"', 1]}, '"a.b"', "1"),
    (STRING | {"enum": ["a.b", 'é"']}, '"é\\""', '"axb"'),
    ({"enum": ["größe", "東a🌍b", "\\xe9"]}, '"größe"', '"grö"'),
    ({"const": "東a🌍b\\xe9"}, '"東a🌍b\\\\xe9"', '"東a🌍bé"'),
    (INTEGERS | {"minItems": 2, "uniqueItems": False}, "[1,1]", "[1]"),
    (INTEGERS | {"uniqueItems": True}, "[1,2]", "[1,1]"),
    (INTEGERS | {"contains": {"const": 1}}, "[1]", "[2]"),
    ({"type": "array", "prefixItems": [INTEGER], "minItems": 2}, "[1,2]", "[1]"),
    ({"type": ["integer", "null"], "minimum": 3}, "null", "1"),
    ({"allOf": [INTEGER, {"minimum": 3}]}, "4", "2"),
    ({"oneOf": [INTEGER, STRING]}, "1", "[]"),
    ({"$defs": {"n": INTEGER}, "$ref": "#/$defs/n", "minimum": 3}, "4", "1"),
    ({"type": "array", "items": {"$ref": "#"}}, "[[[[[[[]]]]]]]", "[1]"),
]


def allowed(matcher: Matcher) -> set[int]:
    mask = np.full(-(-len(TOKENS) // 32), 0x55555555, np.int32)
    matcher.fill_mask(mask)
    bits = np.unpackbits(mask.view(np.uint8), bitorder="little")
    return set(np.flatnonzero(bits[: len(TOKENS)]).tolist())


def accepts(matcher: Matcher, text: str) -> bool:
    """By the masks, with which `advance` must agree."""
    for token_id in [*text.encode(), END]:
        is_allowed = token_id in allowed(matcher)
        assert matcher.advance(token_id) == is_allowed
        if not is_allowed:
            return False
    return True


class GrammarContract(Contract):
    kind = "grammar"

    def backend(self, **settings: Any) -> GrammarBackend:
        """For a toy vocabulary that has every byte. `settings` are fields of its context."""
        settings = {"max_whitespace": 3} | settings
        backend: GrammarBackend = self.build(
            GrammarContext(tokens=TOKENS, end_token_id=END, **settings)
        )
        return backend

    def compiled(self, kind: GrammarKind, source: Any, **settings: Any) -> Callable[[], Matcher]:
        """A maker of matchers, for a grammar given as text or as JSON data."""
        text = source if isinstance(source, str) else json.dumps(source, ensure_ascii=False)
        grammar, provider = Grammar(kind, text), self.entry.provider
        if isinstance(provider, GrammarProvider) and (problem := provider.objection(grammar)):
            pytest.skip(f"It declares that it can't enforce {problem}.")
        # The two halves run in different processes.
        return self.backend(**settings).load(self.backend(**settings).compile(grammar))

    def test_a_mask_holds_every_token_that_fits_and_no_other(self) -> None:
        matcher = self.compiled("regex", "(abc|é)[0-9]{1,2}")()
        assert {TOKENS[i] for i in allowed(matcher)} == {b"a", b"ab", b"abc", b"\xc3", "é".encode()}
        assert {258, 265} < allowed(matcher)
        assert matcher.advance(259)
        digits = set(b"0123456789")
        assert allowed(matcher) == digits | {260}
        assert matcher.advance(ord("7"))
        assert allowed(matcher) == digits | {END}
        assert matcher.advance(ord("7"))
        assert allowed(matcher) == {END}

    @pytest.mark.parametrize(
        ("pattern", "text"), [("a|ab", "ab"), ("(a1)*", "a1a1"), ("(a1)*", ""), (r"^a\$$", "a$")]
    )
    def test_a_match_may_go_on_to_a_longer_one(self, pattern: str, text: str) -> None:
        assert accepts(self.compiled("regex", pattern)(), text)

    @pytest.mark.parametrize(("pattern", "bad"), [("^(?!a)[ab]$", '"a"'), ('^a"b$', '"a"b"')])
    def test_a_hard_pattern_is_enforced_or_refused(self, pattern: str, bad: str) -> None:
        try:
            new_matcher = self.compiled("json_schema", STRING | {"pattern": pattern})
        except ValueError:
            return
        assert not accepts(new_matcher(), bad)

    def test_tokens_without_text_are_never_allowed(self) -> None:
        assert 257 not in allowed(self.compiled("regex", ".*")())

    @pytest.mark.parametrize("lead", [0xE0, 0xED, 0xF0, 0xF4])
    @pytest.mark.parametrize("schema", [None, STRING, STRING | {"pattern": "^.$"}], ids=json.dumps)
    def test_only_valid_utf8_is_allowed(self, lead: int, schema: Any) -> None:
        matcher = (
            self.compiled("json_schema", schema) if schema else self.compiled("regex", ".")
        )()
        assert not schema or matcher.advance(ord('"'))
        assert SURROGATE not in allowed(matcher)
        assert matcher.advance(lead)
        characters = (chr(n).encode(errors="ignore") for n in range(0x800, 0x110000, 64))
        assert allowed(matcher) == {each[1] for each in characters if each[:1] == bytes([lead])}

    @pytest.mark.parametrize("count", [0, 1, 2, 5, 90, 101])
    def test_a_rollback_restores_the_earlier_state(self, count: int) -> None:
        if not self.declares(Capability.ROLLBACK):
            pytest.skip("Its matchers don't roll back.")
        matcher, masks = self.compiled("regex", "(ab1){33}c")(), []
        token_ids = [*b"ab1" * 33, ord("c"), END]
        for token_id in token_ids:
            masks.append(allowed(matcher))
            assert matcher.advance(token_id)
        matcher.rollback(count)
        for position in range(len(token_ids) - count, len(token_ids)):
            assert allowed(matcher) == masks[position]
            assert matcher.advance(token_ids[position])

    @pytest.mark.parametrize("count", [2, 40])
    def test_a_batch_of_masks_equals_each_alone(self, count: int) -> None:
        backend = self.backend()
        new_matcher = backend.load(backend.compile(Grammar("regex", "(abc12)+")))
        matchers = {2 * i + 1: new_matcher() for i in range(count)}
        for index, matcher in matchers.items():
            assert all(map(matcher.advance, b"abc12"[: index % 6]))
        masks = np.full((2 * count, -(-len(TOKENS) // 32)), 5, np.int32)
        expected = masks.copy()
        backend.fill_masks(matchers, masks)
        for index, matcher in matchers.items():
            matcher.fill_mask(expected[index])
        assert (masks == expected).all()

    @pytest.mark.parametrize(("schema", "good", "bad"), SCHEMAS, ids=json.dumps)
    def test_a_keyword_is_enforced_unless_declared(self, schema: Any, good: str, bad: str) -> None:
        new_matcher = self.compiled("json_schema", schema)
        assert accepts(new_matcher(), good)
        assert not accepts(new_matcher(), bad)

    @pytest.mark.parametrize("longest", [0, 3])
    def test_whitespace_is_bounded(self, longest: int) -> None:
        new_matcher = self.compiled("json_schema", RECORD, max_whitespace=longest)
        assert accepts(new_matcher(), '{_"a":_1_}'.replace("_", " " * longest))
        for text in ('{_"a":1}', '{"a":_1}', '{"a":1_}', '_{"a":1}', '{"a":1}_'):
            assert not accepts(new_matcher(), text.replace("_", " " * (2 * longest + 1)))

    def test_a_whitespace_pattern_is_honoured_if_declared(self) -> None:
        if not self.declares(Capability.WHITESPACE_PATTERNS):
            pytest.skip("It takes no whitespace patterns.")
        new_matcher = self.compiled("json_schema", RECORD, whitespace_pattern=r"\n?")
        assert accepts(new_matcher(), '{\n"a":1\n}')
        assert not accepts(new_matcher(), '{"a": 1}')
        assert not accepts(new_matcher(), '{\n\n"a":1}')

    def test_ebnf(self) -> None:
        new_matcher = self.compiled("ebnf", 'root ::= "(" root* ")" | word\nword ::= [a-c]+ "é"')
        assert accepts(new_matcher(), "((abé)(()))")
        assert not accepts(new_matcher(), "((abé)")

    @pytest.mark.parametrize("at_least_one", [False, True])
    @pytest.mark.parametrize("stop_after_first", [False, True])
    def test_structural_tags(self, at_least_one: bool, stop_after_first: bool) -> None:
        tag = {
            "structures": [
                {"begin": "<f=a>", "schema": RECORD, "end": "</f>"},
                {"begin": "<f=é>", "schema": INTEGERS, "end": "</f>"},
                {"begin": "[G]", "schema": RECORD, "end": ""},
            ],
            "triggers": ["<f=", "[G]"],
            "at_least_one": at_least_one,
            "stop_after_first": stop_after_first,
        }
        new_matcher = self.compiled("structural_tag", tag)
        for call in ('<f=a>{"a": 1}</f>', "<f=é>[1]</f>", '[G]{"a":1}'):
            assert accepts(new_matcher(), call)
            assert accepts(new_matcher(), f"so <f\n{call}") != at_least_one
            assert accepts(new_matcher(), f"{call}\n{call} done") != stop_after_first
            assert not accepts(new_matcher(), call.replace("1", "x"))
        assert accepts(new_matcher(), "a < b") != at_least_one
        for text in ("<f=b>", "so <f=a>{}</f>", '<f=a>{"a":1}', '<f=a>{"a":       1}</f>'):
            assert not accepts(new_matcher(), text)

    def test_the_format_of_a_structural_tag(self) -> None:
        if Capability.TAG_FORMATS not in self.entry.provider.capabilities:
            pytest.skip("It doesn't declare TAG_FORMATS.")
        content = {"type": "json_schema", "json_schema": RECORD}
        call = {"type": "tag", "begin": "<f>", "content": content, "end": "</f>"}
        either = {"type": "or", "elements": [call, {"type": "regex", "pattern": "n+o"}]}
        layout = {"type": "sequence", "elements": [{"type": "const_string", "value": "é"}, either]}
        new_matcher = self.compiled("structural_tag", {"type": "structural_tag", "format": layout})
        for text in ('é<f>{"a": 1}</f>', "énno"):
            assert accepts(new_matcher(), text)
        for text in ("nno", "é<f>{}</f>", 'é<f>{"a":       1}</f>'):
            assert not accepts(new_matcher(), text)

    @pytest.mark.parametrize(
        ("kind", "text"), [("regex", "(a"), ("regex", "a)(b"), ("ebnf", "root ::= missing")]
    )
    def test_a_malformed_grammar_is_refused(self, kind: GrammarKind, text: str) -> None:
        with pytest.raises(Exception, match=r"\w"):
            self.compiled(kind, text)
