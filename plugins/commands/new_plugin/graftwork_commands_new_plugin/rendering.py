"""Fills the files of `templates/package` with a name and one of `templates/kinds`."""

import textwrap
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from string import Template

from graftwork.api import API_VERSION

_TEMPLATES = files(__package__) / "templates"


@dataclass(frozen=True, kw_only=True)
class _Kind:
    """The keys of a kind's file. Its texts may use the placeholders that `render` defines."""

    label: str
    hook: str
    target: str
    summary: str
    use: str
    """A command line that puts the provider to work."""
    options: str
    provider: str
    tests: str
    record: str = "Provider"
    fields: str = ""
    """More of the record's keywords."""
    api_imports: Sequence[str] = ()
    other_imports: str = ""
    test_tools: Sequence[str] = ()
    needs_checkpoint: bool = False


@dataclass(frozen=True, kw_only=True)
class Package:
    files: Mapping[str, str]
    label: str
    steps: str
    """The commands that install, test and use it."""


def templates() -> list[str]:
    return sorted(file.name.removesuffix(".toml") for file in (_TEMPLATES / "kinds").iterdir())


def render(template: str, name: str) -> Package:
    prefix = name.lower().replace("-", "_")
    module = f"graftwork_plugin_{prefix}"
    names = {
        "name": name,
        "prefix": prefix,
        "flag": prefix.replace("_", "-"),
        "module": module,
        "package": module.replace("_", "-"),
        "Name": prefix.title().replace("_", ""),
    }
    kind = _Kind(**tomllib.loads(_fill(f"kinds/{template}.toml", names)))
    steps = f"pip install -e '.[test]'\npytest\n{kind.use}"
    parts = {
        **names,
        **vars(kind),
        "steps": steps,
        "api_version": API_VERSION,
        "api_imports": ", ".join(sorted([kind.record, *kind.api_imports, "hookimpl", "option"])),
        "options": textwrap.indent(kind.options, " " * 4),
        "fields": textwrap.indent(kind.fields, " " * 8),
        "test_tools": ", ".join(f'"{tool}"' for tool in ("pytest", *kind.test_tools)),
    }
    written = {
        "pyproject.toml": _fill("package/pyproject.toml.txt", parts),
        "README.md": _fill("package/README.md.txt", parts),
        f"{module}/__init__.py": _fill("package/__init__.py.txt", parts),
        f"{module}/provider.py": kind.provider,
        f"{module}/py.typed": "",
        f"tests/test_{prefix}.py": kind.tests,
    }
    if kind.needs_checkpoint:
        written["tests/conftest.py"] = _fill("package/conftest.py.txt", parts)
    return Package(files=written, label=kind.label, steps=steps)


def _fill(template: str, values: Mapping[str, object]) -> str:
    return Template(_TEMPLATES.joinpath(template).read_text("utf-8")).substitute(values)
