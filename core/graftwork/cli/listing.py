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

_ROLES = {
    role: kind
    for kind in KINDS
    if kind not in ("middleware", "observer", *COMMAND_KINDS)
    for role in (("prefill_attention", "decode_attention") if kind == "attention" else (kind,))
}


@dataclass(frozen=True)
class ListingOptions:
    json: bool = option(False, "Print JSON instead of a table.")


def survey(setup: Setup) -> dict[str, Any]:
    defaults = _defaults(setup)
    return {
        "providers": [_describe(entry, entry in defaults) for entry in setup.registry],
        "failed": [{"package": p, "reason": why} for p, why in setup.registry.failures.items()],
        "defaults": {role: _explain(setup, kind, role) for role, kind in _ROLES.items()},
    }


def as_json(setup: Setup) -> str:
    return json.dumps(survey(setup), indent=2)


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


def _default(setup: Setup, kind: str, role: str) -> Entry:
    """The provider that is chosen when none is named, before any checkpoint has a say."""
    return setup.platform if kind == "platform" else setup.candidates(kind, role=role)[0]


def _defaults(setup: Setup) -> set[Entry]:
    chosen = set()
    for role, kind in _ROLES.items():
        with suppress(ConfigurationError):
            chosen.add(_default(setup, kind, role))
    return chosen


def _explain(setup: Setup, kind: str, role: str) -> dict[str, Any]:
    try:
        name, preferences = _default(setup, kind, role).name, setup.preferences(kind, role)
    except ConfigurationError as error:
        return {"kind": kind, "name": None, "reason": str(error), "preferences": []}
    listed = [
        {"name": each, "package": next(iter(catalog.packages_with(kind, each)), None)}
        for each in preferences
    ]
    return {"kind": kind, "name": name, "reason": None, "preferences": listed}
