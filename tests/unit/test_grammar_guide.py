"""A request's way through thinking and a grammar, token by token."""

import numpy as np
import pytest

from graftwork.api.grammar import Grammar, GrammarContext
from graftwork.registry import Setup
from graftwork.runner.grammars.guide import Compiled, Guide
from graftwork.runner.grammars.vocabulary import Vocabulary, allows
from graftwork.transport.commands import SetVocabulary
from graftwork.transport.messages import GuideSpec, ThinkingSpec
from graftwork_grammar_schemas import Subschema
from tests.support.schemas import INTEGER, STRING, Owner

END, CLOSE, OVERSHOOT = 256, 257, 258
TOKENS = [*(bytes([byte]) for byte in range(256)), b"<eos>", b"</t>", b">{"]
VOCABULARY = Vocabulary(SetVocabulary(TOKENS, [END], END))


def new_guide(regex=r"\{a+\}", start=b"", **more):
    setup = Setup({})
    context = GrammarContext(tokens=VOCABULARY.tokens, end_token_id=END, max_whitespace=1)
    backend = setup.build(setup.lookup("grammar", "llguidance"), context)
    grammar = Grammar("regex", regex)
    compiled = Compiled(backend.load(backend.compile(grammar)), VOCABULARY.usable_in(regex), 0)
    thinking = ThinkingSpec(start_ids=tuple(start), end_marker=b"</t>", end_ids=(CLOSE,), **more)
    spec = GuideSpec(grammars=(grammar,), thinking=thinking)
    return Guide(spec, frozenset([END]), compiled, VOCABULARY)


def allowed(guide):
    mask = np.full(VOCABULARY.num_words, 7, np.int32)
    if guide.matcher:
        guide.matcher.fill_mask(mask)
    guide.finish_mask(mask)
    return {token_id for token_id in range(len(TOKENS)) if allows(mask, token_id)}


def feed(guide, token_ids):
    masks = []
    for token_id in token_ids:
        masks.append(allowed(guide))
        assert token_id in masks[-1]
        assert guide.after(token_id) is guide
    return masks


@pytest.mark.parametrize("marker", [[CLOSE], b"</t>", b"<</t</t>"])
def test_thinking_ends_however_the_marker_is_spelled(marker):
    guide = new_guide()
    masks = feed(guide, [*b"hm{", *marker])
    assert not any(END in mask for mask in masks)
    assert allowed(guide) == {ord("{")}


def test_no_token_may_run_past_the_marker():
    guide = new_guide()
    assert OVERSHOOT in feed(guide, b"</t")[-1]
    assert OVERSHOOT not in allowed(guide)


@pytest.mark.parametrize("path", [b"<tool>", b"<t>x</t><tool>"])
def test_a_start_marker_and_the_grammar_may_begin_alike(path):
    guide = new_guide("<tool>", start=b"<t>")
    assert feed(guide, [*path, END])[2] == {ord("o"), ord(">")}


@pytest.mark.parametrize("path", [b"<f>{a}", b"<t>x</t><f>{a}"])
def test_the_answer_marker_comes_ahead_of_the_grammar(path):
    guide = new_guide(start=b"<t>", answer_ids=tuple(b"<f>"))
    assert feed(guide, [*path, END])[-5] == {ord(">")}


def test_the_grammar_follows_a_forced_end_of_thinking():
    path = [*b"<t>hm", CLOSE, *b"{aa}", END]
    guide = new_guide(start=b"<t>", budget=2)
    masks = feed(guide, path)
    assert masks[5:8] == [{CLOSE}, {ord("{")}, {ord("a")}]


@pytest.mark.parametrize(
    ("schema", "lost"),
    [
        (Owner.model_json_schema()["properties"]["pet"], None),
        ({"oneOf": [{"const": "a"}, {"enum": ["b"]}, INTEGER]}, None),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf"),
        ({"oneOf": [{"const": 1}, {"enum": [1.0, 2]}]}, "oneOf"),
        ({"type": "number", "enum": [1, 2.5], "title": "Size"}, None),
        (STRING | {"enum": ["a"], "minLength": 2}, "minLength beside enum"),
        (STRING | {"anyOf": [{"minLength": 1}]}, "type beside anyOf"),
    ],
)
def test_what_a_choice_would_drop_is_found(schema, lost):
    found = Subschema(Owner.model_json_schema(), "#", schema).needs_intersection()
    assert found.startswith(lost) if lost else found is None
