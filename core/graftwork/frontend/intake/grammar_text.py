"""Checks a grammar's size and form, and spells it in the one way that backends are promised."""

import json
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from graftwork.api import RequestError, Subschema
from graftwork.api.grammar import Grammar, GrammarKind

MAX_GRAMMAR_LENGTH = 2**18
MAX_JSON_DEPTH = 64

_Type = Literal["string", "integer", "number", "boolean", "array", "object", "null"]
_Count = Annotated[int, Meta(ge=0, lt=2**31)]
_Text = Annotated[str, Meta(min_length=1)]
_Some = Annotated[list[Any], Meta(min_length=1)]
_FORMS: dict[str, Any] = {
    "type": _Type | Annotated[list[_Type], Meta(min_length=1)],
    "required": list[str],
    "prefixItems": list[Any],
    "uniqueItems": bool,
    **dict.fromkeys(("$ref", "pattern", "format"), str),
    **dict.fromkeys(("enum", "anyOf", "oneOf", "allOf"), _Some),
    **dict.fromkeys(("properties", "patternProperties", "dependentSchemas"), dict[str, Any]),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), int | float),
    "multipleOf": Annotated[float, Meta(gt=0)],
    **{end + of: _Count for end in ("min", "max") for of in ("Length", "Items", "Properties")},
}


class _Structure(Struct, forbid_unknown_fields=True):
    begin: _Text
    schema: Any = {}
    end: str = ""


class _StructuralTag(Struct, forbid_unknown_fields=True):
    structures: Annotated[list[_Structure], Meta(min_length=1)]
    triggers: list[_Text]
    at_least_one: bool = False
    stop_after_first: bool = False
    type: Literal["structural_tag"] = "structural_tag"


class _Formatted(Struct, forbid_unknown_fields=True):
    format: dict[str, Any]
    type: Literal["structural_tag"] = "structural_tag"


class _JsonFormat(Struct, forbid_unknown_fields=True):
    type: Literal["json_schema"]
    json_schema: Any
    style: Literal["json"] = "json"


class _JsonTag(Struct, forbid_unknown_fields=True):
    begin: _Text
    content: _JsonFormat
    end: str
    type: Literal["tag"] = "tag"


class _TriggeredJsonTags(Struct, forbid_unknown_fields=True):
    """The format that says what `structures` can, and that so needs no special backend."""

    type: Literal["triggered_tags"]
    tags: Annotated[list[_JsonTag], Meta(min_length=1)]
    triggers: list[_Text]
    at_least_one: bool = False
    stop_after_first: bool = False

    def as_structures(self) -> _StructuralTag:
        structures = [_Structure(tag.begin, tag.content.json_schema, tag.end) for tag in self.tags]
        return _StructuralTag(structures, self.triggers, self.at_least_one, self.stop_after_first)


def as_text(kind: GrammarKind, value: Any) -> str:
    """JSON may be given as the data itself."""
    if not isinstance(value, str):
        try:
            value = json.dumps(value, ensure_ascii=False)
        except (TypeError, ValueError, RecursionError):
            raise RequestError(f"{kind} must be JSON text, or data that JSON can hold.") from None
    if len(value) > MAX_GRAMMAR_LENGTH:
        raise RequestError(f"{kind} can have at most {MAX_GRAMMAR_LENGTH} characters.")
    return str(value)


def read_grammar(kind: GrammarKind, text: str) -> Grammar:
    try:
        encoded = text.encode()
    except UnicodeError:
        raise RequestError(f"{kind} must be valid Unicode, without lone surrogates.") from None
    if kind in ("regex", "ebnf"):
        return Grammar(kind, text)
    try:
        data = msgspec.json.decode(encoded.removeprefix(b"\xef\xbb\xbf"))
        _check_depth(data)
        if kind == "structural_tag":
            data = _structural_tag(data)
    except RecursionError:
        raise RequestError(f"{kind} can be nested at most {MAX_JSON_DEPTH} deep.") from None
    except msgspec.DecodeError as error:
        raise RequestError(f"{kind} is invalid: {str(error)[:200]}.") from None
    grammar = Grammar(kind, json.dumps({} if data is True else data, ensure_ascii=False))
    for schema in grammar.schemas():
        _check_schema(schema)
    return grammar


def _check_depth(data: Any) -> None:
    level = [data]
    for _ in range(MAX_JSON_DEPTH + 1):
        nested = (v for v in level if isinstance(v, dict | list))
        level = [part for v in nested for part in (v.values() if isinstance(v, dict) else v)]
    if level:
        raise RecursionError


def _structural_tag(data: Any) -> Any:
    if isinstance(data, dict) and "format" in data:
        formatted = msgspec.convert(data, _Formatted)
        try:
            tag = msgspec.convert(formatted.format, _TriggeredJsonTags).as_structures()
        except msgspec.ValidationError:
            return msgspec.to_builtins(formatted)
    else:
        tag = msgspec.convert(data, _StructuralTag)
    used = {}
    for structure in tag.structures:
        triggers = {trigger for trigger in tag.triggers if structure.begin.startswith(trigger)}
        if len(triggers) != 1:
            raise RequestError(
                "In structural_tag each begin must start with exactly one of the triggers, "
                f"and {structure.begin[:80]!r} starts with {len(triggers)}."
            )
        used[triggers.pop()] = True
        if structure.schema is None or structure.schema is True:
            structure.schema = {}
    tag.triggers = list(used)
    return msgspec.to_builtins(tag)


def _check_schema(root: Any) -> None:
    if root is False:
        raise RequestError("The schema false allows no answer.")
    for schema in Subschema.walk(root):
        for keyword in _FORMS.keys() & schema.keywords.keys():
            try:
                msgspec.convert(schema.keywords[keyword], _FORMS[keyword])
            except msgspec.ValidationError as error:
                raise RequestError(
                    f"The schema's {keyword} at {schema.path[:200]} is invalid: {str(error)[:200]}."
                ) from None
