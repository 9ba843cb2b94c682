"""Look-ups in `sglang.toml`: what becomes of an option of SGLang's that nothing here declares."""

import tomllib
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from graftwork.registry import catalog

_TABLE = tomllib.loads(files("graftwork.registry").joinpath("sglang.toml").read_text("utf-8"))


@dataclass(frozen=True)
class Flag:
    spellings: tuple[str, ...]
    treatment: str
    """`honoured`, `ignored` or `refused`."""
    reason: str
    defaults: tuple[str, ...]
    is_old: bool

    @property
    def name(self) -> str:
        return self.spellings[0]

    def objection(self, name: str, value: Any) -> str | None:
        """Why it can't have that value. `name` is how the user spelt it."""
        if self.treatment == "ignored" or (self.treatment == "refused" and self._is_off(value)):
            return None
        if packages := catalog.packages_with("options", self.name):
            return f"{name} needs the package {packages[0]}."
        way_out = f"Leave it out, or give {self.defaults[0]}" if self.defaults else "Leave it out"
        return f"{name} is not supported: {self.reason or 'no plugin declares it'}. {way_out}."

    def warning(self, name: str, value: Any) -> str | None:
        if self.treatment == "ignored" and value is not None:
            return f"{name} has no effect: {self.reason}."
        return None

    def _is_off(self, value: Any) -> bool:
        text = str(value).lower()
        if value is None or text in ("false", "", "[]", "()", "{}", *self.defaults):
            return True
        with suppress(ValueError):
            return float(text) in map(float, self.defaults)
        return False


def _read_flags() -> Iterator[Flag]:
    for treatment in ("honoured", "ignored", "refused"):
        for group in _TABLE[treatment].values():
            for age in ("old", "new"):
                for entry in group.get(age, ()):
                    names, _, defaults = entry.partition("=")
                    yield Flag(
                        spellings=tuple(names.split("|")),
                        treatment=treatment,
                        reason=group.get("reason", ""),
                        defaults=tuple(filter(None, defaults.split("|"))),
                        is_old=age == "old",
                    )


FLAGS = {spelling: flag for flag in _read_flags() for spelling in flag.spellings}
ENVIRONMENT: dict[str, str] = _TABLE["environment"]
"""The option that each variable sets, if any."""


def lacking_kind(option: str, name: Any) -> str | None:
    """The kind of provider that `name` is, if it is one that only SGLang has."""
    groups = (group for end, group in _TABLE["stand_ins"].items() if option.endswith(end))
    return next((group["kind"] for group in groups if name in group["names"]), None)


def declared_spelling(name: str, declared: Collection[str]) -> str | None:
    """`name`, or another of SGLang's spellings of it, if that is among the `declared`."""
    spellings = (name, *FLAGS[name].spellings) if name in FLAGS else (name,)
    return next((spelling for spelling in spellings if spelling in declared), None)
