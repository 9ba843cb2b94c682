"""The distributions in this repository, read from their `pyproject.toml` files."""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Member:
    name: str
    path: Path
    requires: tuple[str, ...]

    @property
    def module(self) -> str:
        return "graftwork" if self.name == "graftwork-core" else self.name.replace("-", "_")


def read_project(directory: Path) -> dict[str, Any]:
    return tomllib.loads((directory / "pyproject.toml").read_text("utf-8"))


def all_members() -> dict[str, Member]:
    """Every member of the workspace, by name."""
    patterns = read_project(ROOT)["tool"]["uv"]["workspace"]["members"]
    files = sorted(file for pattern in patterns for file in ROOT.glob(f"{pattern}/pyproject.toml"))
    return {member.name: member for member in (_read_member(file.parent) for file in files)}


def installed_with(*extras: str) -> list[Member]:
    """The members that `pip install graftwork[extras]` brings."""
    project = read_project(ROOT)["project"]
    groups = [project["dependencies"], *(project["optional-dependencies"][e] for e in extras)]
    paths = dict.fromkeys(line.partition("{root:uri}/")[2] for group in groups for line in group)
    return [_read_member(ROOT / path) for path in paths]


def _read_member(directory: Path) -> Member:
    project = read_project(directory)
    requires = project["tool"]["hatch"]["metadata"]["hooks"]["custom"]["requires"]
    return Member(project["project"]["name"], directory, tuple(requires))
