"""Where XGrammar departs from JSON Schema. It says nothing of a keyword that it skips."""

import re
from typing import Any

from graftwork.api import Grammar
from graftwork_grammar_schemas import KEYWORDS_BY_TYPE, Subschema, first_objection

_UNENFORCED = {
    *("not", "if", "then", "else", "$dynamicRef", "$recursiveRef"),
    *("uniqueItems", "contains", "minContains", "maxContains", "additionalItems"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}
_FORMATS = {
    *("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"),
    *("uri", "uri-reference", "uri-template", "json-pointer", "relative-json-pointer"),
}
_TOKEN_FORMATS = ("token", "exclude_token", "any_tokens", "token_triggered_tags", "token_dispatch")
_PROPERTY_RULES = {"properties", "patternProperties", "propertyNames", "unevaluatedProperties"}
_MAX_MULTIPLES_RANGE = 1000
_ESCAPE = re.compile(r"\\.")
_LOOKAROUND = re.compile(r"\(\?<?[=!]")
_WIDE_OR_ESCAPE = re.compile(r"\\?([^\0-\x7f])|\\.")


def objection(grammar: Grammar) -> str | None:
    for part in grammar.formats():
        # Special tokens are allowed by their text, so one that is named otherwise stays masked.
        if part.get("type") in _TOKEN_FORMATS:
            return f"the format {part['type']}, which names tokens"
        # With these the library skips required, and the lengths and patterns of strings.
        for name in ("any_order", "excludes"):
            if "json_schema" in part and part.get(name):
                return f"a schema together with {name}"
    return first_objection(grammar.schemas(), _unenforced)


def adapted(root: dict[str, Any]) -> dict[str, Any]:
    """Changes `root` to say the same in a way that the library reads correctly."""
    for schema in list(Subschema.walk(root)):
        keywords = schema.keywords
        if "propertyNames" not in schema.constraints:
            keywords.pop("propertyNames", None)
        if "pattern" in keywords:
            keywords["pattern"] = _in_ascii(keywords["pattern"])
        if rules := keywords.get("patternProperties"):
            keywords["patternProperties"] = {_in_ascii(key): rules[key] for key in rules}
        if not schema.types and (implied := _implied_types(schema)):
            keywords["type"] = implied
        # It allows only the items and properties that a schema lists, even if that is none.
        listed = len(keywords.get("prefixItems", ()))
        needs_more = not listed or keywords.get("minItems", 0) > listed
        if "array" in schema.types and needs_more and "unevaluatedItems" not in keywords:
            keywords.setdefault("items", {})
        if "object" in schema.types and not keywords.keys() & _PROPERTY_RULES:
            keywords.setdefault("additionalProperties", True)
    return root


def patterns_in(schema: Subschema) -> list[str]:
    constraints, keywords = schema.constraints, schema.keywords
    own = [keywords["pattern"]] if "pattern" in constraints else []
    return [*own, *keywords["patternProperties"]] if "patternProperties" in constraints else own


def _in_ascii(pattern: str) -> str:
    """With any other character in a pattern, the library lets it match a bare quote."""
    return _WIDE_OR_ESCAPE.sub(lambda m: rf"\u{{{ord(m[1]):x}}}" if m[1] else m[0], pattern)


def _implied_types(schema: Subschema) -> list[str]:
    return [name for name, keywords in KEYWORDS_BY_TYPE.items() if keywords & schema.constraints]


def _unenforced(schema: Subschema) -> str | None:
    constraints, keywords = schema.constraints, schema.keywords
    if problem := min(constraints & _UNENFORCED, default=None) or schema.needs_intersection():
        return problem
    if "format" in constraints and keywords["format"] not in _FORMATS:
        return f"the format {keywords['format']!r}"
    if problem := schema.mixes_string_rules():
        return problem
    if any(_LOOKAROUND.search(_ESCAPE.sub("_", pattern)) for pattern in patterns_in(schema)):
        return "a pattern with look-around"
    if "multipleOf" in constraints and not _has_plain_multiples(schema):
        return "this multipleOf"
    if problem := schema.requires_unlisted():
        return problem
    if len(rules := constraints & {"properties", "patternProperties", "propertyNames"}) > 1:
        return " together with ".join(sorted(rules)[:2])
    return None


def _has_plain_multiples(schema: Subschema) -> bool:
    keywords = schema.keywords
    factor = keywords["multipleOf"]
    if schema.types - {"null"} != {"integer"} or factor % 1 or factor > _MAX_MULTIPLES_RANGE:
        return False
    low = keywords.get("minimum", keywords.get("exclusiveMinimum"))
    high = keywords.get("maximum", keywords.get("exclusiveMaximum"))
    if low is None or high is None:
        return low is high
    return bool(high - low <= _MAX_MULTIPLES_RANGE)
