"""Spells each kind of grammar in llguidance's dialect of Lark."""

import json
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from graftwork.api import Grammar
from graftwork_grammar_schemas import Subschema

# Otherwise the library would allow just one tokenization of text that the grammar dictates.
_HEADER = '%llguidance {"no_forcing": true}\n'


def to_lark(grammar: Grammar, whitespace: str | None) -> str:
    """`whitespace` is the pattern for a run of it within JSON, or None to allow none."""
    match grammar.kind:
        case "json_schema":
            rules = f"start: {_json(json.loads(grammar.text), whitespace)}"
        case "regex":
            rules = f"start: /{regex_to_lark(grammar.text, 'dw')}/"
        case "ebnf":
            rules = gbnf_to_lark(grammar.text).replace("%llguidance {}", "", 1)
        case "structural_tag":
            rules = _tags(json.loads(grammar.text), whitespace)
    return _HEADER + rules


def _json(schema: dict[str, Any], whitespace: str | None) -> str:
    for part in Subschema.walk(schema):
        for keyword in {"uniqueItems", "propertyNames"} - part.constraints:
            part.keywords.pop(keyword, None)
    # This replaces the caller's own, with which the library would skip keywords in silence.
    options = {"whitespace_pattern": whitespace} if whitespace else {"whitespace_flexible": False}
    return f"%json {json.dumps(schema | {'x-guidance': options}, ensure_ascii=False)}"


def _tags(tag: dict[str, Any], whitespace: str | None) -> str:
    rules = [r"TEXT: /(?s:.*)/", "text: TEXT"]
    leading, triggered = [], []
    for number, trigger in enumerate(tag["triggers"]):
        rules.append(f"trigger_{number}[lazy]: TEXT {_literal(trigger)}")
    for index, structure in enumerate(tag["structures"]):
        begin = structure["begin"]
        number, trigger = next(t for t in enumerate(tag["triggers"]) if begin.startswith(t[1]))
        content = _json(structure["schema"], whitespace)
        rules.append(f"content_{index}: {content}")
        rest = f"content_{index} {_literal(structure['end'])}"
        leading.append(f"{_literal(begin)} {rest}")
        triggered.append(f"trigger_{number} {_literal(begin.removeprefix(trigger))} {rest}")
    rules += [f"leading: {' | '.join(leading)}", f"triggered: {' | '.join(triggered)}"]
    if tag["stop_after_first"]:
        start = "leading" if tag["at_least_one"] else "triggered | text"
    else:
        start = "leading triggered* text" if tag["at_least_one"] else "triggered* text"
    return "\n".join([f"start: {start}", *rules])


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""
