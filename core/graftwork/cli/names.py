"""Tells which option a flag, or a key of a config file, stands for."""

import difflib
from collections.abc import Mapping

from graftwork.api import ConfigurationError
from graftwork.registry import catalog, sglang
from graftwork.registry.options import Option

Target = Option | sglang.Flag


def as_flag(name: str) -> str:
    return f"-{name}" if len(name) == 1 else "--" + name.replace("_", "-")


class Names:
    """`declared` holds options by each of their spellings, and wins over `foreign`."""

    def __init__(
        self, declared: Mapping[str, Option], foreign: Mapping[str, sglang.Flag], see_help: str
    ) -> None:
        self._foreign = foreign
        self._declared = declared
        self._see_help = see_help
        self._targets: dict[str, Target] = dict(declared)
        for name, flag in foreign.items():
            spelling = sglang.declared_spelling(name, declared)
            self._targets[name] = declared[spelling] if spelling else flag

    def exact(self, name: str) -> Target | None:
        return self._targets.get(name)

    def resolve(self, name: str, shown: str) -> Target:
        """The option that `name` spells or begins. Errors call it `shown`."""
        if target := self.exact(name):
            return target
        matches = [known for known in self._targets if name and known.startswith(name)]
        theirs = [known for known in matches if known in self._foreign]
        # A prefix that worked with either version of SGLang goes on working.
        for rivals in ([known for known in theirs if self._foreign[known].is_old], theirs, matches):
            if len({self._targets[known].name for known in rivals}) == 1:
                return self._targets[rivals[0]]
        if matches:
            some = ", ".join(map(as_flag, matches[:6])) + (" and more" if matches[6:] else "")
            raise ConfigurationError(f"{shown} is ambiguous: it begins {some}.")
        raise self.unknown(name, shown)

    def unknown(self, name: str, shown: str) -> ConfigurationError:
        packages = catalog.packages_with("options", name)
        if packages and name not in self._declared:
            return ConfigurationError(f"{shown} needs the package {packages[0]}.")
        nearest = difflib.get_close_matches(name, self._targets, n=1)
        hint = f"Did you mean {as_flag(nearest[0])}?" if nearest else self._see_help
        return ConfigurationError(f"There is no flag {shown}. {hint}")
