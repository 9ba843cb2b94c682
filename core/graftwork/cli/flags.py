"""Makes command-line flags of options classes."""

import argparse
import difflib
import inspect
import json
import types
import typing
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from graftwork.api import ConfigurationError
from graftwork.registry import catalog
from graftwork.registry.options import Option, declared_options


class FlagParser(argparse.ArgumentParser):
    """Reports only the flags that were given, and raises `ConfigurationError` for a mistake."""

    def __init__(self, prog: str, **settings: Any) -> None:
        super().__init__(prog, argument_default=argparse.SUPPRESS, **settings)
        self._options: dict[str, Option] = {}
        self._flags: set[str] = set()

    def add_class(self, options_class: type, owner: str, positionals: Sequence[str] = ()) -> None:
        summary = (inspect.getdoc(options_class) or "").partition("\n")[0].rstrip(".")
        # A dataclass without a docstring is given its signature as one.
        is_written = not summary.startswith(f"{options_class.__name__}(")
        title = f"{summary} ({owner})" if is_written else owner
        options = {option.name: option for option in declared_options(options_class)}
        for option in map(options.pop, positionals):
            shape = {"nargs": "+"} if _shape(option).get("nargs") == "+" else {}
            self.add_argument(option.name, metavar=option.name.upper(), help=_help(option), **shape)
            self._options[option.name] = option
        self.add_options(title, options.values())

    def add_options(self, title: str, options: Iterable[Option]) -> None:
        """An option that several classes declare becomes one flag, which sets them all."""
        group = self.add_argument_group(title)
        for option in options:
            if _flag(option.name) in self._flags:
                continue
            spellings = map(_flag, (option.name, *option.info.aliases))
            flags = [flag for flag in spellings if flag not in self._flags]
            group.add_argument(*flags, dest=option.name, help=_help(option), **_shape(option))
            self._flags.update(flags)
            self._options[option.name] = option

    def read(self, arguments: Sequence[str]) -> dict[str, Any]:
        """The checked values, by option name."""
        given, extra = self.parse_known_args(arguments)
        if extra:
            unknown = [word.partition("=")[0] for word in extra if word.startswith("--")]
            problems = "\n".join(map(self._explain, unknown))
            self.error(problems or f"{extra[0]!r} belongs to no flag. {self._see_help()}")
        return {name: self._options[name].check(value) for name, value in vars(given).items()}

    def error(self, message: str) -> NoReturn:
        raise ConfigurationError(message)

    def _explain(self, flag: str) -> str:
        name = flag.removeprefix("--").replace("_", "-")
        packages = catalog.packages_with("options", name.replace("-", "_"))
        if packages and _flag(name) not in self._flags:
            return f"{flag} needs the package {packages[0]}."
        names = [known.removeprefix("--") for known in self._flags]
        nearest = difflib.get_close_matches(name, names, n=1)
        hint = f"Did you mean --{nearest[0]}?" if nearest else self._see_help()
        return f"There is no flag {flag}. {hint}"

    def _see_help(self) -> str:
        return f"`{self.prog} --help` lists the flags."


def _flag(name: str) -> str:
    return f"-{name}" if len(name) == 1 else "--" + name.replace("_", "-")


def _help(option: Option) -> str:
    has_default = option.default not in (None, "", ()) and option.default is not False
    text = f"{option.info.help} Default: {option.default}." if has_default else option.info.help
    return text.replace("%", "%%")


def _shape(option: Option) -> dict[str, Any]:
    """How many words the flag takes, and what the help calls them."""
    is_union = typing.get_origin(option.annotation) in (typing.Union, types.UnionType)
    members = typing.get_args(option.annotation) if is_union else (option.annotation,)
    kinds = {typing.get_origin(member) or member for member in members} - {types.NoneType}
    if kinds == {bool}:
        return {"nargs": "?", "const": True, "metavar": "BOOL"}
    if kinds & {tuple, list, set, frozenset}:
        return {"nargs": "+", "action": "extend", "metavar": "ITEM"}
    if dict in kinds:
        return {"type": str if str in kinds else json.loads, "metavar": "JSON"}
    if option.choices:
        return {"metavar": "{" + ",".join(map(str, option.choices)) + "}"}
    return {"metavar": "N" if kinds <= {int, float} else "TEXT"}
