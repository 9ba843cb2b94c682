"""The contract for a subcommand of `graftwork`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from typing import Any, NoReturn

from graftwork.api.distributed import Node
from graftwork.api.loading import Prepared
from graftwork.api.models import ModelContext
from graftwork.api.providers import Context, Provider
from graftwork.api.text import Tokenizer


@dataclass(frozen=True, kw_only=True)
class CommandProvider(Provider):
    """A command that says how its line is read. A plain `Provider` gets these defaults.

    An option's alias of one letter is a short flag: `aliases=("o",)` gives `-o`.
    """

    positionals: Sequence[str] = ()
    """Those of its options that are given as bare words, in order. Each is required."""
    engine_flags: bool = True
    """Whether it also takes the engine's flags, `--config` and `--dry-run`."""
    builds: Sequence[str] = ()
    """Kinds of provider that it builds with `build_enabled`. Their options are its flags too."""


def _no_registry(kind: str, names: Sequence[str], context: Context) -> NoReturn:
    raise LookupError(f"Can't build {kind}: this context was made without a registry.")


def _no_model(rank: int) -> NoReturn:
    raise LookupError("Can't load a model: this context was made without a registry.")


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    context: ModelContext
    prepared: Prepared
    tokenizer: Tokenizer | None


@dataclass(frozen=True, kw_only=True)
class CommandContext(Context):
    engine_options: Mapping[str, Any]
    """The engine flags on the command line, as keywords for `Engine`."""
    build_enabled: Callable[[str, Sequence[str], Context], dict[str, Any]] = _no_registry
    """Given a kind, names and a context, builds those providers, then the others that their
    `selected_by` option turns on. Returns them by name, in that order."""
    installed: Callable[[str], Collection[str]] = lambda kind: ()
    """The names of the usable providers of a kind."""
    survey: Callable[[], Mapping[str, Any]] = dict
    """What `graftwork plugins --json` prints, with the choices that `engine_options` lead to."""
    load_model: Callable[[int], AbstractContextManager[LoadedModel]] = _no_model
    """Loads a rank's part of the model that `engine_options` describe, without an engine.

    Rank 0 has it all unless `tp_size` or `pp_size` is set. A part can be read, but not run.
    """


class Follower(ABC):
    """The ranks on a node other than 0, which work for that one's engine."""

    @property
    @abstractmethod
    def is_serving(self) -> bool:
        """True from when all nodes have loaded the model until it ends."""

    @abstractmethod
    def wait(self, timeout: float | None = None) -> bool:
        """Whether it has ended in time. If a failure on any node ended it, this raises that."""

    @abstractmethod
    def close(self, timeout: float = 0) -> None:
        """Ask node 0 to stop, and work on for up to `timeout` seconds while it does."""


class Command(ABC):
    """Its flags are those of its record's options class, and usually the engine's."""

    def __init__(self, context: CommandContext) -> None:
        self.context = context

    @property
    def starts_engine(self) -> bool:
        """For `--dry-run`: False if these options make it a client, with no engine to check."""
        return True

    def check(self) -> Iterable[str]:
        """For `--dry-run`: the problems that `run` would meet. Core checks the engine's options."""
        return ()

    @abstractmethod
    def run(self) -> int:
        """Do the work and return the exit status."""

    def follow(self, node: Node, start: Callable[[], Follower]) -> int:
        """Takes the place of `run` on nodes other than 0. `start` waits for the nodes to meet."""
        with closing(start()) as follower:
            follower.wait()
        return 0
