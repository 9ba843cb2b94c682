"""Reads JSON schemas, so that a grammar backend can tell what it would leave unenforced."""

import time
from collections.abc import Callable
from itertools import combinations
from typing import Any

from graftwork import api
from graftwork.api import RequestError

KEYWORDS_BY_TYPE = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {
        *("items", "prefixItems", "additionalItems", "unevaluatedItems", "minItems", "maxItems"),
        *("uniqueItems", "contains", "minContains", "maxContains"),
    },
    "object": {
        *("properties", "required", "additionalProperties", "unevaluatedProperties"),
        *("patternProperties", "propertyNames", "minProperties", "maxProperties"),
        *("dependencies", "dependentRequired", "dependentSchemas"),
    },
}
_CHOICES = ("$ref", "const", "enum", "anyOf", "oneOf", "allOf")
_GENERAL = {*_CHOICES, "type", "not", "if", "then", "else", "$dynamicRef", "$recursiveRef"}
_JSON_TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
    type(None): "null",
}
_MAX_COMPARED_BRANCHES = 128
_MAX_SECONDS = 1.0


class Subschema(api.Subschema):
    @property
    def types(self) -> set[str]:
        """What its `type` names. Empty if it has none."""
        named = self.keywords.get("type", [])
        return {named} if isinstance(named, str) else set(named)

    @property
    def constraints(self) -> set[str]:
        """Its keywords that can reject a value: no annotations, and none for other types."""
        kinds = {"number" if name == "integer" else name for name in self.types}
        known = _GENERAL.union(*(KEYWORDS_BY_TYPE.get(k, ()) for k in kinds or KEYWORDS_BY_TYPE))
        idle = [] if self.keywords.get("uniqueItems") else ["uniqueItems"]
        if self.keywords.get("propertyNames") in (True, {}, {"type": "string"}):  # As Zod writes.
            idle.append("propertyNames")
        return known.intersection(self.keywords).difference(idle)

    def needs_intersection(self) -> str | None:
        """The constraint that is lost on a compiler which follows just one keyword of a choice.

        Such a compiler reads `oneOf` as `anyOf`, and ignores what stands beside `$ref` or `enum`.
        """
        keywords = self.keywords
        if not (choice := next((name for name in _CHOICES if name in keywords), None)):
            return None
        if choice == "allOf" and len(keywords[choice]) > 1:
            return "allOf with several schemas"
        if choice == "oneOf" and not self._exclusive(keywords[choice]):
            return "oneOf with branches that may overlap"
        others = self.constraints - {choice}
        allowed = self.types | ({"integer"} if "number" in self.types else set())
        if "type" in others and self._types_of({choice: keywords[choice]}) <= allowed:
            others.discard("type")
        if choice == "const" and keywords["const"] in keywords.get("enum", ()):
            others.discard("enum")
        return f"{min(others)} beside {choice}" if others else None

    def mixes_string_rules(self) -> str | None:
        """The constraints of which a compiler that writes one rule for a string would lose one."""
        rules = self.constraints & KEYWORDS_BY_TYPE["string"]
        if len(rules) > 1 and rules & {"format", "pattern"}:
            return " together with ".join(sorted(rules)[:2])
        return None

    def requires_unlisted(self) -> str | None:
        """What is lost on a compiler that writes only the names in `properties`."""
        required = self.keywords["required"] if "required" in self.constraints else ()
        if required and set(required).difference(self.keywords.get("properties", ())):
            return "required for a name that properties lacks"
        return None

    def _follow(self, schema: Any) -> dict[str, Any]:
        for _ in range(8):
            if isinstance(schema, dict) and "$ref" in schema:
                schema = self.resolve(schema["$ref"])
        return schema if isinstance(schema, dict) else {}

    def _values_of(self, schema: Any) -> list[Any] | None:
        schema = self._follow(schema)
        return [schema["const"]] if "const" in schema else schema.get("enum")

    def _types_of(self, schema: Any, descend: bool = True) -> set[str]:
        """All the types that its values may have."""
        if (values := self._values_of(schema)) is not None:
            return {_JSON_TYPES[type(value)] for value in values}
        schema = self._follow(schema)
        branches = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
        if branches and descend:
            return set().union(*(self._types_of(branch, False) for branch in branches))
        return Subschema(self.root, "", schema).types or set(_JSON_TYPES.values())

    def _exclusive(self, branches: list[Any]) -> bool:
        return len(branches) <= _MAX_COMPARED_BRANCHES and all(
            self._differ(*pair) or self._differ_by_tag(*pair) for pair in combinations(branches, 2)
        )

    def _differ(self, first: Any, second: Any) -> bool:
        ours, theirs = self._values_of(first), self._values_of(second)
        if ours is not None and theirs is not None:
            return set(map(_hashable, ours)).isdisjoint(map(_hashable, theirs))
        one, other = (
            {"number" if name == "integer" else name for name in self._types_of(schema, False)}
            for schema in (first, second)
        )
        return one.isdisjoint(other)

    def _differ_by_tag(self, first: Any, second: Any) -> bool:
        first, second = self._follow(first), self._follow(second)
        ours, theirs = first.get("properties", {}), second.get("properties", {})
        tags = set(first.get("required", ())).intersection(second.get("required", ()), ours, theirs)
        are_objects = first.get("type") == second.get("type") == "object"
        return are_objects and any(self._differ(ours[tag], theirs[tag]) for tag in tags)


def _hashable(value: Any) -> Any:
    """All containers count as equal, which errs towards an overlap."""
    return () if isinstance(value, list | dict) else value


def first_objection(schemas: list[Any], judge: Callable[[Subschema], str | None]) -> str | None:
    """The first thing that `judge` names in any part of `schemas`, with its place."""
    deadline = time.thread_time() + _MAX_SECONDS
    for root in schemas:
        for schema in Subschema.walk(root):
            if time.thread_time() > deadline:
                raise RequestError("The schema takes too long to check. Simplify it.")
            if problem := judge(schema):
                return f"{problem[:200]} at {schema.path[:200]}"
    return None
