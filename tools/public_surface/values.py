"""The facts about which values a type accepts, for options, request bodies and stored records."""

from collections.abc import Iterator
from typing import Any

from msgspec import inspect

from tools.public_surface.python import Part

_BOUNDS = {
    "gt": ">",
    "ge": ">=",
    "lt": "<",
    "le": "<=",
    "min_length": "length >=",
    "max_length": "length <=",
}


def value_parts(name: str, annotation: Any) -> Iterator[Part]:
    """One name may come several times. Each field, however deep, is a part of its own."""
    return _walk(name, inspect.type_info(annotation), ())


def _walk(name: str, info: inspect.Type, within: tuple[type, ...]) -> Iterator[Part]:
    match info:
        case inspect.Metadata():
            yield from _walk(name, info.type, within)
        case inspect.UnionType():
            for member in info.types:
                yield from _walk(name, member, within)
        case inspect.LiteralType():
            yield name, {f"takes {value!r}" for value in info.values}
        case inspect.StructType() | inspect.DataclassType():
            if tag := getattr(info, "tag", None):
                name = f"{name}<{tag}>"
            yield name, {"takes object", *(f"needs {f.name}" for f in info.fields if f.required)}
            for field in info.fields if info.cls not in within else ():
                path = f"{name}.{field.encode_name}"
                yield from _walk(path, field.type, (*within, info.cls))
                if isinstance(field.default, bool | int | float | str):
                    yield path, {f"= {field.default!r}"}
        case inspect.CollectionType():
            yield name, {"takes list", *_demands(info)}
            yield from _walk(f"{name}[]", info.item_type, within)
        case _:
            kind = type(info).__name__.removesuffix("Type").lower()
            yield name, {f"takes {kind}", *_demands(info)}


def _demands(info: inspect.Type) -> Iterator[str]:
    for attribute, relation in _BOUNDS.items():
        if (limit := getattr(info, attribute, None)) is not None:
            yield f"needs {relation} {limit}"
