"""Loads the plugins and collects their provider records."""

import difflib
import importlib
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType

import importlib_metadata
import pluggy

from graftwork.api import API_VERSION, ConfigurationError, PlatformProvider, Provider
from graftwork.api.hookspecs import Hooks
from graftwork.registry.kinds import KINDS, Kind
from graftwork.registry.options import declared_options

logger = logging.getLogger("graftwork")

_HOOKS = [kind.hook for kind in KINDS.values()]


@dataclass(frozen=True, eq=False)
class Entry:
    """A provider, and where it came from."""

    kind: Kind
    provider: Provider
    package: str

    @property
    def name(self) -> str:
        return self.provider.name

    @cached_property
    def problem(self) -> str | None:
        """Why it can't be used here."""
        if self.provider.api_version > API_VERSION:
            return f"it needs plugin API {self.provider.api_version}; upgrade graftwork-core"
        try:
            reason: object = self.provider.check() if self.provider.check else None
        except Exception as error:
            return f"its availability check raised {error!r}"
        if reason is None or isinstance(reason, str):
            return reason
        return f"its availability check must return a reason or None, not {reason!r}"

    def handles(self, subject: str) -> bool:
        """Every installed provider is asked, so one that raises must not stop the others."""
        try:
            return bool(self.provider.handles and self.provider.handles(subject))
        except Exception as error:
            logger.warning("Passing over the %s, whose handles() raised %r.", self, error)
            return False

    def __str__(self) -> str:
        return f"{self.kind.label} {self.name!r} ({self.package})"


class Registry:
    """Every provider of the installed plugins and of `plugins`, less those of `disabled`."""

    def __init__(self, plugins: Iterable[object] = (), disabled: Iterable[str] = ()) -> None:
        self.failures: dict[str, str] = {}
        """Why each installed plugin that could not be loaded was skipped, by package."""
        self.hidden: list[str] = []
        """The installed packages that `disabled` names."""
        self._entries: dict[str, dict[str, Entry]] = {kind: {} for kind in KINDS}
        self._load_installed({_normalize(name) for name in disabled})
        for plugin in plugins:
            self._load_given(plugin)

    def entries(self, kind: str) -> list[Entry]:
        return sorted(set(self._entries[kind].values()), key=lambda entry: entry.name)

    def find(self, kind: str, name: str) -> Entry | None:
        return self._entries[kind].get(name)

    def __iter__(self) -> Iterator[Entry]:
        return (entry for kind in KINDS for entry in self.entries(kind))

    def _load_installed(self, disabled: set[str]) -> None:
        # One by one, since pluggy's own loader stops at the first error and hides repeated names.
        known: set[str] = set()
        for point in importlib_metadata.entry_points(group="graftwork"):
            package = point.dist.name if point.dist else point.module
            names = {_normalize(point.name), _normalize(package)}
            known |= names
            if names & disabled:
                self.hidden.append(package)
                continue
            try:
                entries = _collect(point.load(), package)
            except (Exception, SystemExit) as error:
                self.failures[package] = f"{type(error).__name__}: {error}"
                logger.warning("Skipping the plugin %s: %s", package, self.failures[package])
            else:
                self._add(entries)
        if unknown := disabled - known:
            raise ConfigurationError(
                f"disable_plugins names {', '.join(sorted(unknown))}, but no such plugin is "
                "installed. `graftwork plugins` lists the packages."
            )

    def _load_given(self, plugin: object) -> None:
        name = plugin.__name__ if isinstance(plugin, ModuleType) else type(plugin).__qualname__
        try:
            if isinstance(plugin, str):
                name = plugin
                plugin = _import(name)
            entries = _collect(plugin, name)
        except (Exception, SystemExit) as error:
            raise ConfigurationError(f"The plugin {name} can't be loaded: {error}") from error
        if not entries:
            raise ConfigurationError(
                f"The plugin {name} offers no provider. Mark its hooks with "
                "graftwork.api.hookimpl, and have them yield records."
            )
        self._add(entries)

    def _add(self, entries: list[Entry]) -> None:
        for entry in entries:
            for name in (entry.name, *entry.provider.aliases):
                other = self._entries[entry.kind.name].setdefault(name, entry)
                if other is not entry:
                    raise ConfigurationError(
                        f"Both {other.package} and {entry.package} provide the {entry.kind.label} "
                        f"{name!r}. Uninstall one, or hide it with disable_plugins."
                    )


def _import(name: str) -> ModuleType:
    hint = "give the name of a module that is installed or whose folder is in PYTHONPATH"
    if name.endswith(".py") or "/" in name:
        raise ValueError(f"that is a path; {hint}")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise ValueError(f"{error}; {hint}") from None


def _collect(plugin: object, package: str) -> list[Entry]:
    """A manager for each plugin ties every record to its package and contains its mistakes."""
    manager = pluggy.PluginManager("graftwork")
    manager.add_hookspecs(Hooks)
    manager.register(plugin, package)
    for caller in manager.get_hookcallers(plugin) or ():
        if not caller.has_spec() and not all(one.optionalhook for one in caller.get_hookimpls()):
            [nearest] = difflib.get_close_matches(caller.name, _HOOKS, n=1, cutoff=0)
            raise TypeError(f"there is no hook {caller.name}. Did you mean {nearest}?")
    entries = []
    for kind in KINDS.values():
        expected = PlatformProvider if kind.name == "platform" else Provider
        for records in getattr(manager.hook, kind.hook)():
            if not isinstance(records, Iterable):
                raise TypeError(f"{kind.hook} must yield its records, or return a list of them")
            for record in records:
                if not isinstance(record, expected):
                    raise TypeError(f"{kind.hook} gave {record!r}, not a {expected.__name__}")
                _check_options(record)
                entries.append(Entry(kind, record, package))
    return entries


def _check_options(record: Provider) -> None:
    names = [option.name for option in declared_options(record.options)] if record.options else []
    switch = record.selected_by
    if switch and switch not in names and not hasattr(record.options, switch):
        raise TypeError(f"{record.name!r} is selected by {switch}, not its own option")


def _normalize(name: str) -> str:
    return name.lower().replace("_", "-").replace(".", "-")
