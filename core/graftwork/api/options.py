"""How an option is declared.

An options class is a frozen dataclass whose fields are made with `option`. Each field becomes an
`Engine` keyword and a command-line flag, and its annotation decides which values are accepted.
"""

from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class OptionInfo:
    help: str
    aliases: tuple[str, ...]
    minimum: float | None
    maximum: float | None


def option(
    default: T,
    help: str,
    *,
    aliases: tuple[str, ...] = (),
    minimum: float | None = None,
    maximum: float | None = None,
) -> T:
    """Declare a field of an options class. The bounds are inclusive."""
    if isinstance(default, list | dict | set):
        raise TypeError(f"an option's default can't be {default!r}; give a tuple, or None")
    metadata: dict[str, Any] = {"graftwork": OptionInfo(help, aliases, minimum, maximum)}
    return field(default=default, metadata=metadata)
