"""Look-ups in `catalog.toml`."""

import tomllib
from importlib.resources import files

_CATALOG = tomllib.loads(files("graftwork.registry").joinpath("catalog.toml").read_text("utf-8"))

DEFAULTS: dict[str, list[str]] = _CATALOG["defaults"]
PACKAGES: dict[str, dict[str, list[str]]] = _CATALOG["packages"]
STORAGE_OPTIONS: list[str] = _CATALOG["storage_options"]


def packages_with(section: str, name: str | None = None) -> list[str]:
    """Our packages that list `name`, or anything, under a kind or under `options`."""
    return [
        package
        for package, sections in PACKAGES.items()
        if section in sections and (name is None or name in sections[section])
    ]
