"""How a format is written down: once, for both the parser and the grammar."""

import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from graftwork_text_parsers.arguments import Json, Syntax

NAME, ARGUMENTS, ID = "$name", "$arguments", "$id"
_ATOM = re.compile(r"\$[a-z]+|<[^<>$\s]*>|<[\w:]+|\[[A-Z_]+\]|\w+|\S")


def atoms_of(layout: str) -> tuple[str, ...]:
    """Its markers, words, signs and blanks to fill. Any white space may stand between them."""
    return tuple(_ATOM.findall(layout))


def _openai_id(name: str, index: int) -> str:
    return f"call_{uuid.uuid4().hex[:24]}"


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """A layout is the text of a call, with `$name`, `$arguments` and `$id` to fill in."""

    models: str
    aliases: Sequence[str] = ()
    calls: Mapping[str, str]
    """The layouts that a grammar allows, each as the trigger that starts it and the rest."""
    calls_by_sign: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """What a grammar allows instead, if the chat template has that text."""
    variants: Sequence[str] = ()
    """Further layouts that are read. One without a name is simply dropped."""
    sequels: Sequence[str] = ()
    """The same, but only right after a call."""
    syntax: Syntax = field(default_factory=Json)
    call_id: Callable[[str, int], str] = _openai_id

    @property
    def layouts(self) -> list[str]:
        """All that may stand anywhere in a reply."""
        tables = (self.calls, *self.calls_by_sign.values())
        written = [trigger + rest for table in tables for trigger, rest in table.items()]
        return [*written, *self.variants]
