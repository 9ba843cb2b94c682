"""Builds a command, and the providers that it asks for, from a command line's values."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from graftwork.api import Command, CommandContext, Context, LoadedModel
from graftwork.cli.listing import survey
from graftwork.registry import Entry, Setup
from graftwork.registry.building import construct
from graftwork.registry.options import build_options, declared_options
from graftwork.registry.setup import options_classes

logger = logging.getLogger("graftwork")


class Builder:
    def __init__(self, setup: Setup, values: Mapping[str, Any]) -> None:
        self._setup = setup
        self._values = values
        names = _names(options_classes(setup.registry))
        self.engine_options = {name: value for name, value in values.items() if name in names}

    def command(self, entry: Entry) -> Command:
        context = CommandContext(
            engine_options=self.engine_options,
            build_enabled=self._enabled,
            installed=self._installed,
            survey=lambda: survey(Setup(self.engine_options)),
            load_model=self._load_model,
        )
        command: Command = self._build(entry, context)
        return command

    def _load_model(self, rank: int) -> AbstractContextManager[LoadedModel]:
        from graftwork.cli.model import load_model  # It imports torch.

        return load_model(self.engine_options, rank)

    def _installed(self, kind: str) -> list[str]:
        return [entry.name for entry in self._setup.registry.entries(kind) if not entry.problem]

    def _enabled(self, kind: str, names: Sequence[str], context: Context) -> dict[str, Any]:
        installed = self._setup.registry.entries(kind)
        switched_on = [e.name for e in installed if self._is_switched_on(e)]
        chosen = dict.fromkeys(self._setup.lookup(kind, name) for name in (*names, *switched_on))
        read = _names([entry.provider.options for entry in chosen]).union(self.engine_options)
        for entry in installed:
            for name in sorted(_names([entry.provider.options]) - read):
                if self._values.get(name):
                    logger.warning("%s has no effect: the %s is not in use.", name, entry)
        return {entry.name: self._build(entry, context) for entry in chosen}

    def _is_switched_on(self, entry: Entry) -> bool:
        switch = entry.provider.selected_by
        return bool(switch and getattr(self._options_of(entry), switch))

    def _options_of(self, entry: Entry) -> Any:
        options_class = entry.provider.options
        return build_options(options_class, self._values) if options_class else None

    def _build(self, entry: Entry, context: Context) -> Any:
        return construct(
            entry,
            replace(
                context,
                options=self._options_of(entry),
                build=lambda name: self._build(self._setup.lookup(entry.kind.name, name), context),
            ),
        )


def _names(classes: Sequence[type | None]) -> set[str]:
    return {option.name for cls in classes if cls for option in declared_options(cls)}
