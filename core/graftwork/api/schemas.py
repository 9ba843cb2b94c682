"""The parts of a JSON schema, which core checks and grammar backends read."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import unquote

from graftwork.api.errors import RequestError

_SINGLE = {
    *("items", "additionalItems", "unevaluatedItems", "contains", "not", "if", "then", "else"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
}
_LISTED = {"anyOf", "oneOf", "allOf", "prefixItems"}
_NAMED = {"properties", "patternProperties", "dependentSchemas"}


@dataclass(frozen=True, eq=False)
class Subschema:
    """A schema object within `root`. Changing `keywords` changes the root."""

    root: Any
    path: str
    """Such as `#/properties/name`, for messages."""
    keywords: dict[str, Any]

    @classmethod
    def walk(cls, root: Any) -> Iterator[Self]:
        """Each one that `root` makes use of, once. Those of a `Grammar` have all been checked.

        Elsewhere, a keyword of the wrong form may raise anything once its schema has been yielded.
        """
        pending, seen = [("#", root)], set()
        while pending:
            path, keywords = pending.pop()
            if isinstance(keywords, bool) or id(keywords) in seen:
                continue
            if not isinstance(keywords, dict):
                raise RequestError(f"The schema at {path[:200]} must be an object or a boolean.")
            seen.add(id(keywords))
            yield (schema := cls(root, path, keywords))
            for keyword, value in keywords.items():
                if keyword == "$ref":
                    pending.append((value, schema.resolve(value)))
                elif keyword in _NAMED:
                    pending += ((f"{path}/{keyword}/{name}", part) for name, part in value.items())
                elif keyword == "dependencies" and isinstance(value, dict):
                    parts = ((name, part) for name, part in value.items() if isinstance(part, dict))
                    pending += ((f"{path}/{keyword}/{name}", part) for name, part in parts)
                elif keyword in _LISTED or (keyword == "items" and isinstance(value, list)):
                    pending += ((f"{path}/{keyword}/{i}", part) for i, part in enumerate(value))
                elif keyword in _SINGLE:
                    pending.append((f"{path}/{keyword}", value))

    def resolve(self, reference: str) -> Any:
        """What a `$ref` points to. Nothing is ever fetched."""
        first, *steps = unquote(reference).split("/")
        try:
            schema = {"#": self.root}[first]
            for step in steps:
                name = step.replace("~1", "/").replace("~0", "~")
                schema = schema[int(name) if isinstance(schema, list) else name]
        except (LookupError, TypeError, ValueError):
            raise RequestError(
                f"The $ref {reference[:200]!r} points to nothing in the schema. "
                "Use a pointer within it, such as #/$defs/name."
            ) from None
        return schema
