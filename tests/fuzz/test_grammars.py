"""A schema is refused with a reason, or is fit for the backend's library."""

import pytest

from graftwork.api import RequestError
from graftwork.frontend.intake.grammar_text import read_grammar
from graftwork_grammar_llguidance import graftwork_grammar_backends
from graftwork_grammar_llguidance.lark import to_lark
from graftwork_grammar_outlines import schemas as outlines
from graftwork_grammar_xgrammar import schemas as xgrammar
from tests.fuzz.mutations import spoil_json, trying

TAGGED = {"type": "object", "properties": {"k": {"const": 1}}, "required": ["k"]}
SCHEMAS = [
    {"type": "object", "properties": {"a": {"$ref": "#/$defs/A"}}, "$defs": {"A": {"enum": [1]}}},
    {"oneOf": [TAGGED, TAGGED | {"properties": {"k": {"enum": [2, "b"]}}}, {"type": "null"}]},
    {"type": ["integer", "null"], "minimum": 0, "maximum": 9, "multipleOf": 3},
    {"type": "array", "prefixItems": [{"pattern": "^é+$"}], "items": True, "minItems": 1},
    {"type": "string", "anyOf": [{"type": "string", "format": "date"}, {"const": "a"}]},
    {"patternProperties": {"a": {"allOf": [{"maxLength": 2}]}}, "additionalProperties": False},
    {"type": "integer", "const": 1, "enum": [1], "default": {"$ref": "#/type"}},
]
[LLGUIDANCE] = graftwork_grammar_backends()


def prepare_for_llguidance(grammar):
    return LLGUIDANCE.objection(grammar) or to_lark(grammar, None)


def preparing(module):
    return lambda grammar: module.objection(grammar) or list(map(module.adapted, grammar.schemas()))


@pytest.mark.parametrize(
    "prepare",
    [prepare_for_llguidance, preparing(xgrammar), preparing(outlines)],
    ids=["llguidance", "xgrammar", "outlines"],
)
def test_schemas(rng, prepare):
    accepted = 0
    for _ in range(400):
        kind, data = "json_schema", rng.choice(SCHEMAS)
        if rng.random() < 0.2:
            structures = [{"begin": "<f>", "schema": data, "end": "</f>"}]
            kind, data = "structural_tag", {"structures": structures, "triggers": ["<f"]}
        text = spoil_json(rng, data).decode(errors="surrogateescape")
        with trying(text, RequestError):
            accepted += bool(prepare(read_grammar(kind, text)))
    assert accepted > 20
