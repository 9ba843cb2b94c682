"""Reads options classes, and checks values against them."""

import dataclasses
import math
import os
import typing
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from graftwork.api import ConfigurationError
from graftwork.api.options import OptionInfo

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Option:
    name: str
    annotation: Any
    default: Any
    info: OptionInfo
    constrained: Any
    """The annotation with any `Annotated` constraints, which `annotation` leaves out."""

    @property
    def choices(self) -> tuple[Any, ...]:
        is_literal = typing.get_origin(self.annotation) is typing.Literal
        return typing.get_args(self.annotation) if is_literal else ()

    @property
    def is_secret(self) -> bool:
        return names_a_secret(self.name)

    def check(self, value: Any) -> Any:
        """`value` as the option's type. Text that spells a number or a boolean is converted."""
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        try:
            value = msgspec.convert(value, self.constrained, strict=False, dec_hook=_as_path)
        except msgspec.ValidationError as error:
            wanted = f"Choose from {', '.join(map(str, self.choices))}" if self.choices else error
            shown = "that" if self.is_secret else repr(value)
            raise ConfigurationError(f"{self.name} can't be {shown}. {wanted}.") from None
        if isinstance(value, int | float):
            low = -math.inf if self.info.minimum is None else self.info.minimum
            high = math.inf if self.info.maximum is None else self.info.maximum
            if abs(value) == math.inf or not low <= value <= high:
                raise ConfigurationError(
                    f"{self.name} can't be {value}. Give a finite number from {low} to {high}."
                )
        return value


def names_a_secret(option: str) -> bool:
    return option.endswith(("_key", "_keys", "_password", "_secret", "_token"))


def _as_path(wanted: type, value: Any) -> Any:
    """msgspec asks for each type that it doesn't know, and refuses a result of another."""
    return Path(value) if wanted is Path and isinstance(value, str) else value


@cache
def declared_options(options_class: type) -> tuple[Option, ...]:
    if not dataclasses.is_dataclass(options_class):
        raise TypeError(f"mark {options_class.__name__} with @dataclass(frozen=True)")
    annotations = typing.get_type_hints(options_class)
    constrained = typing.get_type_hints(options_class, include_extras=True)
    options = []
    for field in dataclasses.fields(options_class):
        if "graftwork" not in field.metadata:
            raise TypeError(f"declare {options_class.__name__}.{field.name} with option()")
        name, info = field.name, field.metadata["graftwork"]
        options.append(Option(name, annotations[name], field.default, info, constrained[name]))
    return tuple(options)


def build_options(options_class: type[T], values: Mapping[str, Any]) -> T:
    """An instance made of those `values` that the class declares. None means unset."""
    chosen: dict[str, Any] = {}
    for option in declared_options(typing.cast(type, options_class)):
        spellings = [n for n in (option.name, *option.info.aliases) if values.get(n) is not None]
        if any(values[name] != values[spellings[0]] for name in spellings[1:]):
            raise ConfigurationError(f"{' and '.join(spellings)} are one option. Give only one.")
        if spellings:
            chosen[option.name] = option.check(values[spellings[0]])
    return options_class(**chosen)
