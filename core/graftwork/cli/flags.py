"""Makes flags of options classes, and reads the command line, a file and the environment."""

import argparse
import inspect
import itertools
import json
import os
import re
import types
import typing
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

from graftwork.api import ConfigurationError
from graftwork.cli.config import read_config
from graftwork.cli.names import Names, Target, as_flag
from graftwork.registry import sglang
from graftwork.registry.options import Option, declared_options

_FLAG = re.compile(r"--|-[A-Za-z]")
_YAML_BOOLEANS = {"yes": "true", "on": "true", "no": "false", "off": "false"}
_LOG_LEVELS = ("log_level", "log_level_http")
"""SGLang passes these to `logging`, in any case."""


@dataclass
class Reading:
    """The values that passed their checks, by option name, and all that is wrong with the rest."""

    values: dict[str, Any] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @contextmanager
    def noting_problems(self, place: str = "") -> Iterator[None]:
        try:
            yield
        except ConfigurationError as error:
            self.problems.append(f"{place}: {error}" if place else str(error))

    def require_no_problems(self) -> None:
        if self.problems:
            raise ConfigurationError("\n".join(dict.fromkeys(self.problems)))


@dataclass(frozen=True)
class _Given:
    target: Target
    value: Any
    shown: str
    place: str = ""


class FlagParser(argparse.ArgumentParser):
    """Reports only what was given. With `like_sglang`, it knows SGLang's flags and `--config`."""

    def __init__(self, prog: str, *, like_sglang: bool = False, **settings: Any) -> None:
        super().__init__(prog, argument_default=argparse.SUPPRESS, allow_abbrev=False, **settings)
        self._like_sglang = like_sglang
        self._flags: dict[str, Option] = {}
        self._bare_words: dict[str, Option] = {}

    def add_class(self, options_class: type, owner: str, positionals: Sequence[str] = ()) -> None:
        options = {option.name: option for option in declared_options(options_class)}
        for option in map(options.pop, positionals):
            shape: dict[str, Any] = {"nargs": "+"} if shape_of(option) == "list" else {}
            self.add_argument(option.name, metavar=option.name.upper(), help=_help(option), **shape)
            self._bare_words[option.name] = option
        summary = summary_of(options_class)
        self.add_options(f"{summary} ({owner})" if summary else owner, options.values())

    def add_options(self, title: str, options: Iterable[Option]) -> None:
        """An option that several classes declare becomes one flag, which sets them all."""
        group = self.add_argument_group(title)
        for option in options:
            if option.name in self._flags:
                continue
            names = [n for n in (option.name, *option.info.aliases) if n not in self._flags]
            flags = map(as_flag, names)
            group.add_argument(*flags, dest=option.name, help=_help(option), **_arity(option))
            self._flags |= dict.fromkeys(names, option)

    def read(self, arguments: Sequence[str]) -> Reading:
        """The command line wins over the file, and the file over the environment."""
        reading = Reading()
        names = Names(self._flags, sglang.FLAGS if self._like_sglang else {}, self._see_help())
        given = self._from_line(arguments, names, reading)
        if self._like_sglang:
            path = given["config"].value if "config" in given else None
            from_file = _from_file(path, names, reading) if path is not None else {}
            given = _from_environment(names, reading) | from_file | given
        for name, item in given.items():
            with reading.noting_problems(item.place):
                if isinstance(item.target, Option):
                    reading.values[name] = _checked(item.target, item.value)
                elif objection := item.target.objection(item.shown, item.value):
                    raise ConfigurationError(objection)
                elif warning := item.target.warning(item.shown, item.value):
                    reading.warnings.append(warning)
        return reading

    def error(self, message: str) -> NoReturn:
        raise ConfigurationError(message)

    def _from_line(
        self, arguments: Sequence[str], names: Names, reading: Reading
    ) -> dict[str, _Given]:
        """argparse stops at the first mistake, so it gets only sound flags, spelt in full."""
        given: dict[str, _Given] = {}
        sound: list[str] = []
        lacks_secret = False
        for first, *words in _split_at_flags(arguments):
            may_be_secret, lacks_secret = lacks_secret, False
            if may_be_secret and not names.exact(_name_of(first.partition("=")[0])):
                continue  # The line fails anyway, and no message may quote this.
            if not first.startswith("--") or first in ("--", "--help"):
                sound += [first, *words]
                continue
            shown, equals, attached = first.partition("=")
            with reading.noting_problems():
                target, is_negated = _resolve_flag(shown, names)
                if is_negated:
                    equals, attached = "=", "false"
                if isinstance(target, sglang.Flag):
                    value = attached if equals else " ".join(words) if words else True
                    given[target.name] = _Given(target, value, shown)
                    sound += words if equals else []
                elif equals or words or shape_of(target) == "bool":
                    sound += [as_flag(target.name) + equals + attached, *words]
                else:
                    lacks_secret = target.is_secret
                    hint = f" If it starts with a hyphen, write {shown}=VALUE."
                    raise ConfigurationError(
                        f"{shown} needs a value.{hint if lacks_secret else ''}"
                    )
        with reading.noting_problems():
            parsed, extra = self.parse_known_args(sound)
            options = self._flags | self._bare_words
            given |= {n: _Given(options[n], value, as_flag(n)) for n, value in vars(parsed).items()}
            if extra:
                lacks_model = "model_path" in self._flags and "model_path" not in given
                hint = "If it is the model, put --model before it. " if lacks_model else ""
                self.error(f"{extra[0]!r} belongs to no flag. {hint}{self._see_help()}")
        return given

    def _see_help(self) -> str:
        return f"`{self.prog} --help` lists the flags."


def _split_at_flags(arguments: Sequence[str]) -> Iterator[list[str]]:
    """Each flag with the words after it. As for argparse, no flag has a space before its `=`."""
    end = arguments.index("--") + 1 if "--" in arguments else len(arguments)
    starts = [
        index
        for index, word in enumerate(arguments[:end])
        if index == 0 or (_FLAG.match(word) and " " not in word.partition("=")[0])
    ]
    return (list(arguments[a:b]) for a, b in itertools.pairwise([*starts, len(arguments)]))


def _name_of(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def _resolve_flag(flag: str, names: Names) -> tuple[Target, bool]:
    """The option, and whether the flag is the `--no-` form of it."""
    name = _name_of(flag)
    if "_" in flag:
        raise names.unknown(name, flag)
    negated = None if names.exact(name) else names.exact(name.removeprefix("no_"))
    if negated and (isinstance(negated, sglang.Flag) or shape_of(negated) == "bool"):
        return negated, True
    return names.resolve(name, flag), False


def _from_file(path: str, names: Names, reading: Reading) -> dict[str, _Given]:
    given: dict[str, _Given] = {}
    with reading.noting_problems():
        for setting in read_config(path):
            with reading.noting_problems(setting.place):
                target, value = names.resolve(setting.name, setting.key), setting.value
                if target.name == "config":
                    raise ConfigurationError("One config file can't name another.")
                if isinstance(value, str) and (
                    isinstance(target, sglang.Flag) or shape_of(target) == "bool"
                ):
                    value = _YAML_BOOLEANS.get(value.lower(), value)
                item = _Given(target, value, setting.key, setting.place)
                if (earlier := given.setdefault(target.name, item)).value != value:
                    raise ConfigurationError(
                        f"{setting.key} has another value at {earlier.place}. Keep only one."
                    )
    return {name: item for name, item in given.items() if item.value is not None}


def _from_environment(names: Names, reading: Reading) -> dict[str, _Given]:
    given = {}
    for variable, name in sglang.ENVIRONMENT.items():
        value = os.environ.get(variable)
        if value is not None and (target := names.exact(name)) and isinstance(target, Option):
            given[name] = _Given(target, value, variable, variable)
        elif value and not name:
            reading.warnings.append(f"{variable} has no effect: it only tunes SGLang's internals.")
    return given


def _checked(option: Option, value: Any) -> Any:
    shape = shape_of(option)
    if isinstance(value, str):
        if option.name in _LOG_LEVELS:
            value = {"warn": "warning", "": "info"}.get(value.lower(), value.lower())
        elif shape == "list":
            value = value.split()
        elif shape == "json" and str not in _kinds(option):
            try:
                value = json.loads(value)
            except ValueError as error:
                raise ConfigurationError(f"{as_flag(option.name)} takes JSON: {error}.") from None
    return option.check(value)


def summary_of(options_class: type) -> str:
    summary = (inspect.getdoc(options_class) or "").partition("\n")[0].rstrip(".")
    # A dataclass without a docstring is given its signature as one.
    return "" if summary.startswith(f"{options_class.__name__}(") else summary


def shape_of(option: Option) -> str:
    """`bool`, `list`, `json`, `number` or `text`."""
    kinds = _kinds(option)
    if kinds == {bool}:
        return "bool"
    if kinds & {tuple, list, set, frozenset}:
        return "list"
    return "json" if dict in kinds else "number" if kinds <= {int, float} else "text"


def _kinds(option: Option) -> set[Any]:
    is_union = typing.get_origin(option.annotation) in (typing.Union, types.UnionType)
    members = typing.get_args(option.annotation) if is_union else (option.annotation,)
    return {typing.get_origin(member) or member for member in members} - {types.NoneType}


def _help(option: Option) -> str:
    has_default = option.default not in (None, "", ()) and option.default is not False
    text = f"{option.info.help} Default: {option.default}." if has_default else option.info.help
    return text.replace("%", "%%")


def _arity(option: Option) -> dict[str, Any]:
    """How many words the flag takes, and what the help calls them."""
    if option.choices:
        return {"metavar": "{" + ",".join(map(str, option.choices)) + "}"}
    arities: dict[str, dict[str, Any]] = {
        "bool": {"nargs": "?", "const": True, "metavar": "BOOL"},
        "list": {"nargs": "+", "action": "extend", "metavar": "ITEM"},
        "json": {"metavar": "JSON"},
        "number": {"metavar": "N"},
        "text": {"metavar": "TEXT"},
    }
    return arities[shape_of(option)]
