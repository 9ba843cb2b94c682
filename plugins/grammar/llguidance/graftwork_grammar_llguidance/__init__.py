"""Grammars and JSON schemas, enforced by llguidance."""

from collections.abc import Iterator
from importlib.util import find_spec

from graftwork.api import Capability, Grammar, GrammarProvider, hookimpl
from graftwork_grammar_schemas import Subschema, first_objection

_UNENFORCED = {
    *("not", "if", "then", "else", "$dynamicRef", "$recursiveRef"),
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    *("propertyNames", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}
_FORMATS = {
    *("date", "time", "date-time", "duration"),
    *("email", "hostname", "ipv4", "ipv6", "uri", "uuid"),
}


@hookimpl
def graftwork_grammar_backends() -> Iterator[GrammarProvider]:
    yield GrammarProvider(
        "llguidance",
        f"{__name__}.backend:LLGuidanceBackend",
        summary="Compiles in milliseconds, and enforces the most of JSON Schema",
        check=lambda: None if find_spec("llguidance") else "llguidance is not installed",
        objection=_objection,
        capabilities={Capability.ROLLBACK, Capability.WHITESPACE_PATTERNS},
    )


def _objection(grammar: Grammar) -> str | None:
    return first_objection(grammar.schemas(), _unenforced)


def _unenforced(schema: Subschema) -> str | None:
    """The library itself refuses the rarer cases, such as a `oneOf` whose branches overlap."""
    constraints = schema.constraints
    if "format" in constraints and schema.keywords["format"] not in _FORMATS:
        return f"the format {schema.keywords['format']!r}"
    return min(constraints & _UNENFORCED, default=None)
