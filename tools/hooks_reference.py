"""Writes docs/hooks.md from the hooks and their contracts: `python -m tools.hooks_reference`."""

import inspect
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import graftwork_server.api
import graftwork_server.testing
from graftwork import api, layers, testing
from graftwork.api.hookspecs import Hooks
from graftwork.cli.names import as_flag
from graftwork.registry import catalog
from graftwork.registry.kinds import KINDS, Kind
from tools.definitions import Member, aliases, call, docstring, is_promised, members

PAGE = Path(__file__).parent.parent / "docs" / "hooks.md"

INTRODUCTION = """\
# Hooks

`python -m tools.hooks_reference` writes this page from the code. [Writing a plugin](plugins.md)
shows how the parts fit.

A hook is a function marked with `hookimpl`. It takes no arguments, runs once at start-up, and
yields provider records. Each section has the class to derive from, the context that its constructor
gets, the types that they use, and the suite to test it with.

Names are in `graftwork.api` and suites in `graftwork.testing`, except for those of routes, which
are in [`graftwork_server.api`](server.md#routes-from-a-plugin) and `graftwork_server.testing`. A
method or field in **bold** must be given. [Layers](#layers) has what models are built from."""

_NAMES: dict[str, Any] = vars(api) | vars(graftwork_server.api)
_CLASSES = [value for name in api.__all__ if inspect.isclass(value := _NAMES[name])]
_SUITES = [
    getattr(module, name)
    for module in (testing, graftwork_server.testing)
    for name in module.__all__
]
_SHOWN_WITH = {
    "graftwork.api.packed": "graftwork.api.quantization",
    "graftwork.api.recurrence": "graftwork.api.models",
    "graftwork.api.schemas": "graftwork.api.grammar",
}
"""For each module that has no contract of its own."""


def contract_of(kind: Kind) -> tuple[type, type]:
    """The class that its providers derive from, and that of their context."""
    contract = _NAMES[re.findall(r"`(\w+)`", getattr(Hooks, kind.hook).__doc__)[0]]
    annotation = contract.__init__.__annotations__["context"]
    return contract, _NAMES[getattr(annotation, "__name__", annotation)]


def render() -> str:
    index = (
        (f"[`{k.hook}`](#{k.hook})", f"`{k.name}`", f"`{as_flag(k.option)}`" if k.option else "")
        for k in KINDS.values()
    )
    blocks = [INTRODUCTION, _table(("Hook", "Kind", "Flag"), index), "## For every kind"]
    for cls in (api.Provider, api.Capability, api.Context, testing.Contract):
        blocks += _section(cls)
    errors = [cls for cls in _CLASSES if issubclass(cls, Exception)]
    rows = [(f"`{cls.__name__}({cls.__mro__[1].__name__})`", docstring(cls)) for cls in errors]
    blocks += ["### Errors", _table(("Name", "Meaning"), rows)]
    for kind in KINDS.values():
        blocks += _hook(kind)
    blocks += _layers()
    return "\n\n".join(filter(None, blocks)) + "\n"


def _hook(kind: Kind) -> Iterator[str]:
    contract, context = contract_of(kind)
    module = contract.__module__
    packages = ", ".join(f"`{name}`" for name in catalog.packages_with(kind.name))
    yield f"## `{kind.hook}`"
    yield _prose(f"{getattr(Hooks, kind.hook).__doc__} Ours are in {packages}.")
    if kind is _kinds_in(module)[0]:
        yield _prose((sys.modules[module].__doc__ or "").partition("\n\n")[2])
    shown = [contract, context, *(cls for cls in _CLASSES if _home_of(cls) is kind)]
    for cls in dict.fromkeys(shown):
        yield from _section(cls)
    if kind is _kinds_in(module)[0]:
        modules = [module, *(other for other, home in _SHOWN_WITH.items() if home == module)]
        named = [one for name in modules for one in aliases(name) if one.name in api.__all__]
        yield _table(("Alias", "Meaning"), map(_row, named))
    for suite in (suite for suite in _SUITES if getattr(suite, "kind", "") == kind.name):
        yield from _section(suite)
    if kind.name == "policy":
        yield from _section(testing.SampleRequest)


def _layers() -> Iterator[str]:
    values: list[Any] = [getattr(layers, name) for name in layers.__all__]
    yield "## Layers"
    yield _prose(f"`graftwork.layers`: {layers.__doc__}")
    yield _table(("Function", "Meaning"), (_row(call(v)) for v in values if inspect.isfunction(v)))
    for cls in (value for value in values if not inspect.isfunction(value)):
        made = [one for one in [call(cls)] if one.declaration]
        promised = [one for one in members(cls) if is_promised(cls, one.name)]
        yield f"### `{cls.__name__}`"
        yield _prose(docstring(cls))
        yield _table(("Name", "Meaning"), map(_row, [*made, *promised]))


def _home_of(cls: type) -> Kind | None:
    """Among the kinds of its module, the first that uses it, or else just the first."""
    if cls is api.PlatformProvider:
        return KINDS["platform"]
    kinds = _kinds_in(_SHOWN_WITH.get(cls.__module__, cls.__module__))
    owners = (kind for kind in kinds if cls in contract_of(kind))
    users = (kind for kind in kinds if cls in _reach(contract_of(kind)))
    return next(iter([*owners, *users, *kinds]), None)


def _kinds_in(module: str) -> list[Kind]:
    return [kind for kind in KINDS.values() if contract_of(kind)[0].__module__ == module]


def _reach(classes: Iterable[type]) -> list[type]:
    found = list(classes)
    for cls in found:
        words = {word for one in members(cls) for word in re.findall(r"\w+", one.declaration)}
        found += [other for other in _CLASSES if other.__name__ in words and other not in found]
    return found


def _section(cls: type) -> Iterator[str]:
    unexported = (base for base in cls.__mro__[1:] if base not in (*_NAMES.values(), *_SUITES))
    listed = {one.name: one for base in (*unexported, cls) for one in members(base)}.values()
    # Core makes contexts, so a provider gives none of their fields.
    is_given = not issubclass(cls, api.Context)
    promised = [one for one in listed if is_promised(cls, one.name)]
    rows = [_row(one, bold=is_given) for one in promised]
    yield f"### `{cls.__name__}`"
    yield _prose(docstring(cls))
    yield _table(("Name", "Meaning"), rows)


def _row(member: Member, *, bold: bool = False) -> tuple[str, str]:
    name = "`{}`".format(re.sub(r"ClassVar\[(.*)\]", r"\1", member.declaration))
    return f"**{name}**" if bold and member.is_required else name, member.doc


def _table(head: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    cells = [[" ".join(cell.split()).replace("|", "\\|") for cell in row] for row in rows]
    lines = ["| " + " | ".join(row) + " |" for row in (head, *cells)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]]) if cells else ""


def _prose(text: str) -> str:
    return textwrap.fill(" ".join(text.split()), 100, break_on_hyphens=False)


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
