"""The contract for a subcommand of `graftwork`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from graftwork.api.providers import Context


@dataclass(frozen=True, kw_only=True)
class CommandContext(Context):
    engine_options: Mapping[str, Any]
    """The engine flags on the command line, as keywords for `Engine`."""


class Command(ABC):
    """Its flags are those of its record's options class, and the engine's."""

    def __init__(self, context: CommandContext) -> None:
        self.context = context

    @abstractmethod
    def run(self) -> int:
        """Do the work and return the exit status."""
