"""What `graftwork plugins` prints."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from graftwork.api import ConfigurationError, option
from graftwork.registry import Entry, Setup, catalog
from graftwork.registry.kinds import KINDS
from graftwork.registry.setup import COMMAND_KINDS

SUMMARY = "List each provider, its package, and whether it is usable here."


@dataclass(frozen=True)
class ListingOptions:
    json: bool = option(False, "Print JSON instead of a table.")


def as_json(setup: Setup) -> str:
    defaults = _defaults(setup)
    providers = [_describe(entry, entry in defaults) for entry in setup.registry]
    failed = [{"package": name, "reason": why} for name, why in setup.registry.failures.items()]
    return json.dumps({"providers": providers, "failed": failed}, indent=2)


def as_text(setup: Setup) -> str:
    defaults = _defaults(setup)
    name_width = max((len(entry.name) for entry in setup.registry), default=0)
    package_width = max((len(entry.package) for entry in setup.registry), default=0)
    lines = []
    for kind in KINDS.values():
        lines.append(
            f"{kind.name} (--{kind.option.replace('_', '-')})" if kind.option else kind.name
        )
        entries = setup.registry.entries(kind.name)
        for entry in entries:
            status = "unusable" if entry.problem else "default" if entry in defaults else "usable"
            columns = f"  {entry.name:<{name_width}}  {status:<8}  {entry.package:<{package_width}}"
            lines.append(f"{columns}  {entry.provider.summary}".rstrip())
            if entry.problem:
                lines.append(f"  {'':<{name_width}}  because {entry.problem}")
        if not entries:
            lines.append(f"  none; install {' or '.join(catalog.packages_with(kind.name))}")
    if setup.registry.failures:
        lines.append("failed to load")
        lines += [f"  {package}: {why}" for package, why in setup.registry.failures.items()]
    return "\n".join(lines)


def _describe(entry: Entry, is_default: bool) -> dict[str, Any]:
    return {
        "kind": entry.kind.name,
        "name": entry.name,
        "aliases": list(entry.provider.aliases),
        "package": entry.package,
        "summary": entry.provider.summary,
        "usable": not entry.problem,
        "reason": entry.problem,
        "default": is_default,
    }


def _defaults(setup: Setup) -> set[Entry]:
    """The providers that are chosen when none is named, before any checkpoint has a say."""
    chosen = set()
    with suppress(ConfigurationError):
        chosen.add(setup.platform)
    for kind in KINDS.keys() - {"platform", "middleware", "observer", *COMMAND_KINDS}:
        for role in ("prefill_attention", "decode_attention") if kind == "attention" else (None,):
            with suppress(ConfigurationError):
                chosen.add(setup.candidates(kind, role=role)[0])
    return chosen
