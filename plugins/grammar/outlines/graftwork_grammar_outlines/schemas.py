"""Where Outlines departs from JSON Schema. It says nothing of a keyword that it skips."""

import re
from typing import Any

from graftwork.api import Grammar
from graftwork_grammar_schemas import Subschema, first_objection

_ENFORCED = {
    *("type", "$ref", "const", "enum", "anyOf", "oneOf", "allOf"),
    *("minLength", "maxLength", "pattern", "format"),
    *("items", "prefixItems", "minItems", "maxItems"),
    *("properties", "required", "additionalProperties"),
}
_FORMATS = {"date", "time", "date-time", "uuid"}
_MAX_REFERENCE_DEPTH = 3
# A pattern is pasted between quotes, so it must be unable to match what JSON has to escape.
_ESCAPE = r"\\[dw.+*?()|{}\[\]/-]"
_CLASS = r"\[(?:\\[dw.-]|\w-\w|[\w .@+/:])+-?\]"
_PLAIN_PATTERN = re.compile(rf"\^?(?:{_ESCAPE}|{_CLASS}|[\w @/:,(){{}}|+*?-])*\$?", re.ASCII)
_NEEDS_ESCAPE = re.compile(r'["\\\0-\x1f]')
_WIDE_RANGE = re.compile(r"[0-9A-Z]-[_a-z]")


def objection(grammar: Grammar) -> str | None:
    if grammar.kind not in ("json_schema", "regex"):
        return grammar.kind
    schemas = grammar.schemas()
    if problem := first_objection(schemas, _unenforced):
        return problem
    if any(map(_refers_deeply, schemas)):
        return f"a $ref that is recursive, or nested over {_MAX_REFERENCE_DEPTH} deep"
    return None


def adapted(root: dict[str, Any]) -> dict[str, Any]:
    """Changes `root` to say the same in a way that the library reads correctly."""
    for schema in Subschema.walk(root):
        if "pattern" in schema.constraints:
            body = schema.keywords["pattern"].removeprefix("^").removesuffix("$")
            schema.keywords["pattern"] = f"(?-u:{body})"
    return root


def _unenforced(schema: Subschema) -> str | None:
    constraints, keywords = schema.constraints, schema.keywords
    if problem := min(constraints - _ENFORCED, default=None) or schema.needs_intersection():
        return problem
    if len(schema.types) > 1 and constraints - {"type", "enum", "const"}:
        return f"{min(constraints - {'type'})} beside several types"
    if "format" in constraints and keywords["format"] not in _FORMATS:
        return f"the format {keywords['format']!r}"
    if problem := schema.mixes_string_rules():
        return problem
    pattern = keywords["pattern"] if "pattern" in constraints else ""
    if not _PLAIN_PATTERN.fullmatch(pattern) or _WIDE_RANGE.search(pattern):
        return "a pattern that may match quotes, backslashes or control characters"
    if problem := schema.requires_unlisted():
        return problem
    if "properties" in constraints and any(map(_NEEDS_ESCAPE.search, keywords["properties"])):
        return "a property name with a quote, a backslash or a control character"
    if "prefixItems" in constraints:
        size = len(keywords["prefixItems"])
        if not keywords.get("minItems", 0) <= size <= keywords.get("maxItems", size):
            return "minItems or maxItems beside prefixItems"
    return None


def _refers_deeply(root: Any) -> bool:
    references, resolve = _references(root), Subschema(root, "#", root).resolve
    for _ in range(_MAX_REFERENCE_DEPTH):
        references = {inner for outer in references for inner in _references(resolve(outer))}
    return bool(references)


def _references(data: Any) -> set[str]:
    if isinstance(data, list):
        return set().union(*map(_references, data))
    if not isinstance(data, dict):
        return set()
    if isinstance(reference := data.get("$ref"), str):
        return {reference}
    return _references(
        [part for name, part in data.items() if name not in ("$defs", "definitions")]
    )
