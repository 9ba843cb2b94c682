"""The contract for a subcommand of `graftwork`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from graftwork.api.providers import Context, Provider


@dataclass(frozen=True, kw_only=True)
class CommandProvider(Provider):
    """A command that says how its line is read. A plain `Provider` gets these defaults.

    An option's alias of one letter is a short flag: `aliases=("o",)` gives `-o`.
    """

    positionals: Sequence[str] = ()
    """Those of its options that are given as bare words, in order. Each is required."""
    engine_flags: bool = True
    """Whether it also takes the engine's flags and `--config`."""


@dataclass(frozen=True, kw_only=True)
class CommandContext(Context):
    engine_options: Mapping[str, Any]
    """The engine flags on the command line, as keywords for `Engine`."""


class Command(ABC):
    """Its flags are those of its record's options class, and usually the engine's."""

    def __init__(self, context: CommandContext) -> None:
        self.context = context

    @abstractmethod
    def run(self) -> int:
        """Do the work and return the exit status."""
