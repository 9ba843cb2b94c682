"""Gives the type that its schema asks for to a value that was written as bare text."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

BAD_LITERAL = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_MAX_NODES = 64
_TYPE_NAMES = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def to_json(value: Any) -> str:
    """Raises one of `BAD_LITERAL` for what JSON in UTF-8 can't hold."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()


def types_of(parameters: Mapping[str, Any], key: str) -> set[str]:
    """The JSON types that a parameter may have. Empty if the schema doesn't say."""
    pending, types = [_child(_child(parameters, "properties"), key)], set[str]()
    for _ in range(_MAX_NODES):
        if not pending:
            break
        schema = pending.pop()
        types.update(name for name in _listed(_child(schema, "type")) if isinstance(name, str))
        for value in _listed(_child(schema, "enum")) + _listed(_child(schema, "const")):
            types.update(_TYPE_NAMES.get(type(value), ()))
        for keyword in ("anyOf", "oneOf", "allOf"):
            pending += _listed(_child(schema, keyword))
        if isinstance(reference := _child(schema, "$ref"), str):
            target: Any = parameters
            for step in reference.split("/")[1:]:
                target = _child(target, step)
            pending.append(target)
    return types


def typed_json(text: str, types: set[str]) -> str:
    """Templates write values as JSON, or as Python prints them. Any other is a string."""
    for read in (json.loads, ast.literal_eval):
        with suppress(*BAD_LITERAL):
            value = read(text.strip())
            if "string" not in types or _TYPE_NAMES.get(type(value), set()) & types - {"string"}:
                return to_json(value)
    return json.dumps(text, ensure_ascii=False)


def _child(schema: Any, key: str) -> Any:
    return schema.get(key) if isinstance(schema, Mapping) else None


def _listed(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]
