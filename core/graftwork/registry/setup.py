"""One engine's options, and the providers that they lead to."""

import dataclasses
import difflib
import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar, cast

from graftwork.api import ConfigurationError, Context, PlatformProvider
from graftwork.registry import catalog, sglang
from graftwork.registry.building import construct
from graftwork.registry.discovery import Entry, Registry
from graftwork.registry.kinds import KINDS
from graftwork.registry.options import build_options, declared_options
from graftwork.registry.settings import (
    CORE_OPTIONS,
    ProcessOptions,
    ProviderOptions,
    SchedulingOptions,
)

logger = logging.getLogger("graftwork")

T = TypeVar("T")

COMMAND_KINDS = ("command", "routes")
"""An engine builds none of these, so their options are not its own."""

_UNUSED_WHEN = {
    "lora": "without enable_lora",
    "draft_policy": "where nothing drafts. See speculative_algorithm",
    "pooler": "on a model that generates. See is_embedding",
    "media": "where no images are taken",
    "balancer": "with one replica. See dp_size",
    "transfer": "without disaggregation_mode",
    "tokenizer": "with skip_tokenizer_init",
    "detokenizer": "with skip_tokenizer_init",
}
"""Kinds that an engine may do without, though one is named."""


class Setup:
    """Checks `given`, the engine's keywords. Equal keywords give equal choices in any process."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        process = build_options(ProcessOptions, given)
        self.registry = Registry(process.plugins, process.disable_plugins)
        self.built: set[tuple[str, str]] = set()
        """The kind and name of every provider built so far."""
        classes = options_classes(self.registry)
        self._warnings: list[str] = []
        self.given = given = self._with_stand_ins(self._sort_out(given, classes))
        self._options: dict[type, Any] = {cls: build_options(cls, given) for cls in classes}

    def get(self, options_class: type[T]) -> T:
        return cast(T, self._options[options_class])

    def values(self) -> dict[str, Any]:
        """Every option by its main name, defaults included."""
        return {
            name: value for group in self._options.values() for name, value in vars(group).items()
        }

    @cached_property
    def platform(self) -> Entry:
        if named := self.named("platform"):
            return named
        usable = self._usable("platform")
        accelerators = [e for e in usable if cast(PlatformProvider, e.provider).accelerator]
        usual = [entry for entry in usable if entry.name in catalog.DEFAULTS["platform"]]
        return self._only("platform", accelerators or usual or usable)

    def require(self, kinds: Iterable[str]) -> None:
        """Fail early, naming every one of `kinds` that has nothing installed."""
        kinds = list(kinds)
        missing = [
            f"\n  {KINDS[kind].label}: {' or '.join(catalog.packages_with(kind))}"
            for kind in kinds
            if not self.registry.entries(kind)
        ]
        if missing:
            raise ConfigurationError(
                f"Plugins are missing. Install one for each of these:{''.join(missing)}"
                + self._failures()
            )
        for kind in kinds:
            self.named(kind)

    def check_optional_names(self) -> None:
        """Fail early for a wrong name that would else be found late, or never."""
        for kind in (*_UNUSED_WHEN, "profiler"):
            self.named(kind)

    def named(self, kind: str) -> Entry | None:
        """The provider that the user asked for, if any."""
        name = self._name_given(kind)
        asked = {} if name is None else {self.lookup(kind, name): f"{KINDS[kind].option}={name}"}
        for entry in self.registry.entries(kind):
            if self._is_switched_on(entry):
                asked[self.lookup(kind, entry.name)] = str(entry.provider.selected_by)
        if len(asked) > 1:
            raise ConfigurationError(f"{' and '.join(asked.values())} disagree. Give only one.")
        return next(iter(asked), None)

    def enabled(self, kind: str, names: Iterable[str]) -> list[Entry]:
        """Those named, in that order, then by name the others that `selected_by` turns on."""
        switched_on = [e.name for e in self.registry.entries(kind) if self._is_switched_on(e)]
        return list(dict.fromkeys(self.lookup(kind, name) for name in (*names, *switched_on)))

    def lookup(self, kind: str, name: Any) -> Entry:
        """The usable provider of that name."""
        entry = self.registry.find(kind, name)
        if entry and not entry.problem:
            return entry
        if entry:
            cause = f"The {entry} can't be used: {entry.problem}."
        elif packages := catalog.packages_with(kind, name):
            cause = f"The {KINDS[kind].label} {name!r} needs the package {packages[0]}."
        else:
            cause = f"There is no {KINDS[kind].label} named {name!r}."
        usable = ", ".join(entry.name for entry in self._usable(kind)) or "none"
        raise ConfigurationError(f"{cause} Usable here: {usable}.{self._failures()}")

    def preferences(self, kind: str, role: str | None = None) -> Sequence[str]:
        """The names on the platform's list, or else on the catalog's, best first."""
        prefers = cast(PlatformProvider, self.platform.provider).prefers
        return prefers.get(role or kind) or prefers.get(kind) or catalog.DEFAULTS.get(kind, ())

    def preferred(self, kind: str, role: str | None = None) -> list[Entry]:
        """The usable providers on the preference list, best first."""
        return [entry for entry in self._listed(kind, role) if not entry.problem]

    def warn_if_best_is_unusable(self, kind: str, chosen: Entry) -> None:
        best = next(iter(self._listed(kind)), chosen)
        if best.problem and not self.named(kind):
            logger.warning("Using the slower %s, not the %s: %s.", chosen, best, best.problem)

    def candidates(self, kind: str, *, role: str | None = None, subject: str = "") -> list[Entry]:
        """The providers to try, in order, for `subject`: an architecture or a path.

        That is the named one, else those made for the subject, else those made for anything.
        Unlisted providers count only when one stands alone, so load order never decides.
        """
        if named := self.named(kind):
            return [named]
        usable = self._usable(kind)
        fitting = [e for e in usable if e.handles(subject)]
        fitting = fitting or [e for e in usable if not e.provider.handles]
        listed = [entry for entry in self.preferred(kind, role) if entry in fitting]
        return listed or [self._only(kind, fitting, subject)]

    def choose(self, kind: str, *, subject: str = "") -> Entry:
        return self.candidates(kind, subject=subject)[0]

    def build(self, entry: Entry, context: Context, wrappers: Sequence[Entry] = ()) -> Any:
        """Construct a provider. Its context gains its options and the means to wrap another."""
        if entry in wrappers:
            raise ConfigurationError(f"The {entry} can't wrap itself. Have it build another.")

        def build_other(name: str) -> Any:
            return self.build(self.lookup(entry.kind.name, name), context, [*wrappers, entry])

        provider = construct(
            entry, dataclasses.replace(context, options=self._options_of(entry), build=build_other)
        )
        self.built.add((entry.kind.name, entry.name))
        return provider

    def warn_about_unused_options(self, built: Collection[tuple[str, str]]) -> None:
        """Name the options that were changed although nothing in use reads them."""
        for warning in self._warnings:
            logger.warning("%s", warning)
        for kind, when in _UNUSED_WHEN.items():
            if self._name_given(kind) and kind not in dict(built):
                logger.warning("%s has no effect %s.", KINDS[kind].option, when)
        threshold = "priority_scheduling_preemption_threshold"
        if threshold in self.given and not self.get(SchedulingOptions).enable_priority_scheduling:
            logger.warning("%s has no effect without enable_priority_scheduling.", threshold)
        used = {e.provider.options for e in self.registry if (e.kind.name, e.name) in built}
        read = {
            option.name for cls in (*used, *CORE_OPTIONS) if cls for option in declared_options(cls)
        }
        for entry in self.registry:
            if not entry.provider.options or entry.kind.name in COMMAND_KINDS:
                continue
            for option in declared_options(entry.provider.options):
                changed = getattr(self._options_of(entry), option.name) != option.default
                if changed and option.name not in read:
                    read.add(option.name)
                    logger.warning("%s has no effect: the %s is not in use.", option.name, entry)

    def _name_given(self, kind: str) -> str | None:
        option = KINDS[kind].option
        name = getattr(self.get(ProviderOptions), option) if option else None
        return None if name == "auto" else name

    def _listed(self, kind: str, role: str | None = None) -> list[Entry]:
        names = self.preferences(kind, role)
        return [entry for name in names if (entry := self.registry.find(kind, name))]

    def _is_switched_on(self, entry: Entry) -> bool:
        switch = entry.provider.selected_by
        return bool(switch and getattr(self._options_of(entry), switch))

    def _options_of(self, entry: Entry) -> Any:
        return self._options.get(entry.provider.options) if entry.provider.options else None

    def _usable(self, kind: str) -> list[Entry]:
        return [entry for entry in self.registry.entries(kind) if not entry.problem]

    def _only(self, kind: str, entries: list[Entry], subject: str = "") -> Entry:
        if len(entries) == 1:
            return entries[0]
        label, option = KINDS[kind].label, KINDS[kind].option
        if entries:
            names = ", ".join(entry.name for entry in entries)
            raise ConfigurationError(f"More than one {label} fits: {names}. Set {option} to one.")
        if not subject:
            self.require([kind])
        installed = "; ".join(
            f"{entry.name} ({entry.problem})" if entry.problem else entry.name
            for entry in self.registry.entries(kind)
        )
        raise ConfigurationError(
            f"No {label} can serve {subject or 'this machine'}. Installed: {installed or 'none'}. "
            f"Install a plugin that can.{self._failures()}"
        )

    def _failures(self) -> str:
        failed = [
            f"\nThe plugin {package} failed to load: {reason}"
            for package, reason in self.registry.failures.items()
        ]
        hidden = [f"\ndisable_plugins hides {package}." for package in self.registry.hidden]
        return "".join(failed + hidden)

    def _sort_out(self, given: Mapping[str, Any], classes: Iterable[type]) -> dict[str, Any]:
        """The declared options among `given`. Others of SGLang's are ignored or refused."""
        known = [
            name
            for cls in classes
            for option in declared_options(cls)
            for name in (option.name, *option.info.aliases)
        ]
        kept: dict[str, Any] = {}
        problems = []
        for name, value in given.items():
            if spelling := sglang.declared_spelling(name, known):
                if kept.setdefault(spelling, value) is not value and kept[spelling] != value:
                    problems.append(f"{name} repeats another option. Give only one spelling.")
            elif name not in sglang.FLAGS:
                problems.append(explain_unknown(name, known))
            elif objection := sglang.FLAGS[name].objection(f"The option {name}", value):
                problems.append(objection)
            elif warning := sglang.FLAGS[name].warning(name, value):
                self._warnings.append(warning)
        if problems:
            raise ConfigurationError("\n".join(problems) + self._failures())
        return kept

    def _with_stand_ins(self, given: dict[str, Any]) -> dict[str, Any]:
        for option, name in given.items():
            if (kind := sglang.lacking_kind(option, name)) and not self.registry.find(kind, name):
                given[option] = "auto"
                self._warnings.append(
                    f"{option}={name} is not installed, so the nearest backend stands in: the one "
                    "that this model would get without the option."
                )
        return given


def options_classes(registry: Registry) -> list[type]:
    """The engine's options classes: core's, then those of the providers."""
    plugins = (e.provider.options for e in registry if e.kind.name not in COMMAND_KINDS)
    return list(dict.fromkeys([*CORE_OPTIONS, *filter(None, plugins)]))


def options_owners(entries: Iterable[Entry]) -> dict[type, str]:
    """The package of each options class: the one that defines it, where several use it."""
    owners: dict[type, str] = {}
    for entry in entries:
        if (options := entry.provider.options) and (
            options not in owners or options.__module__.startswith(entry.package.replace("-", "_"))
        ):
            owners[options] = entry.package
    return owners


def explain_unknown(name: str, known: Iterable[str]) -> str:
    if packages := catalog.packages_with("options", name):
        return f"The option {name} needs the package {packages[0]}."
    nearest = difflib.get_close_matches(name, list(known), n=1)
    hint = f"Did you mean {nearest[0]}?" if nearest else "`graftwork serve --help` lists them."
    return f"There is no option {name!r}. {hint}"
