"""Writes docs/hooks.md from the hooks and their contracts: `python -m tools.hooks_reference`."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import graftwork_server.api
import graftwork_server.testing
from graftwork import api, testing
from graftwork.api.hookspecs import Hooks
from graftwork.cli.names import as_flag
from graftwork.registry import catalog
from graftwork.registry.kinds import KINDS, Kind

PAGE = Path(__file__).parent.parent / "docs" / "hooks.md"

INTRODUCTION = """\
# Hooks

`python -m tools.hooks_reference` writes this page from the code. [Writing a plugin](plugins.md)
shows how the parts fit.

A hook is a function marked with `hookimpl`. It takes no arguments, runs once at start-up, and
yields provider records. Names are in `graftwork.api` and suites in `graftwork.testing`, except for
those of routes, which are in `graftwork_server.api` and `graftwork_server.testing`. A method or
field in **bold** must be given."""

_NAMES: dict[str, Any] = vars(api) | vars(graftwork_server.api)
_SUITES = [
    getattr(module, name)
    for module in (testing, graftwork_server.testing)
    for name in module.__all__
]


def render() -> str:
    index = (
        (f"[`{k.hook}`](#{k.hook})", f"`{k.name}`", f"`{as_flag(k.option)}`" if k.option else "")
        for k in KINDS.values()
    )
    blocks = [INTRODUCTION, _table(("Hook", "Kind", "Flag"), index), "## Records"]
    records = [v for n, v in _NAMES.items() if n.endswith("Provider") and v is not api.Provider]
    for cls in (api.Provider, *records, api.Capability, api.Context):
        blocks += [
            f"### `{cls.__name__}`",
            _prose(_doc(cls)),
            _table(("Name", "Meaning"), _fields(cls)),
        ]
    for kind in KINDS.values():
        blocks += _hook(kind)
    return "\n\n".join(filter(None, blocks)) + "\n"


def _hook(kind: Kind) -> Iterator[str]:
    purpose = _doc(getattr(Hooks, kind.hook))
    contract = _NAMES[re.findall(r"`(\w+)`", purpose)[0]]
    annotation = contract.__init__.__annotations__["context"]
    context = _NAMES[getattr(annotation, "__name__", annotation)]
    suites = [suite.__name__ for suite in _SUITES if getattr(suite, "kind", "") == kind.name]
    packages = catalog.packages_with(kind.name)
    yield f"## `{kind.hook}`"
    yield _prose(f"{purpose} {_doc(contract)}")
    yield _prose(f"Tested by {_code(suites)}. Ours are in {_code(packages)}.")
    yield _table((f"`{contract.__name__}`", "Meaning"), [*_fields(contract), *_methods(contract)])
    yield _table((f"`{context.__name__}`", "Meaning"), _fields(context), bold=False)


def _fields(cls: type) -> Iterator[tuple[str, str]]:
    for node, following in pairwise([*_body(cls), ast.Pass()]):
        if isinstance(node, ast.AnnAssign):
            name = f"{ast.unparse(node.target)}: {ast.unparse(node.annotation)}"
        elif isinstance(node, ast.Assign):
            name = ast.unparse(node.targets[0])
        else:
            continue
        meaning = ast.literal_eval(following.value) if isinstance(following, ast.Expr) else ""
        if not name.startswith("_"):
            yield f"`{name}`" if node.value else f"**`{name}`**", meaning


def _methods(cls: type) -> Iterator[tuple[str, str]]:
    for node in _body(cls):
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
            marks = set(map(ast.unparse, node.decorator_list))
            arguments = ast.unparse(node.args).removeprefix("self").removeprefix(", ")
            joint = ":" if "property" in marks else f"({arguments}) ->"
            name = f"`{node.name}{joint} {ast.unparse(node.returns or ast.Constant(None))}`"
            yield (
                f"**{name}**" if "abstractmethod" in marks else name,
                ast.get_docstring(node) or "",
            )


def _body(cls: type) -> list[ast.stmt]:
    [definition] = ast.parse(inspect.getsource(cls)).body
    assert isinstance(definition, ast.ClassDef)
    return definition.body


def _doc(thing: Any) -> str:
    """Its own docstring, and not one that it inherits or that `dataclass` makes up."""
    [definition] = ast.parse(textwrap.dedent(inspect.getsource(thing))).body
    assert isinstance(definition, ast.ClassDef | ast.FunctionDef)
    return ast.get_docstring(definition) or ""


def _table(head: tuple[str, ...], rows: Iterable[tuple[str, ...]], *, bold: bool = True) -> str:
    cells = [[" ".join(cell.split()).replace("|", "\\|") for cell in row] for row in rows]
    lines = ["| " + " | ".join(row) + " |" for row in (head, *cells)]
    table = "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]]) if cells else ""
    return table if bold else table.replace("**`", "`").replace("`**", "`")


def _prose(text: str) -> str:
    return textwrap.fill(" ".join(text.split()), 100, break_on_hyphens=False)


def _code(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
