"""The examples use only what a stranger's plugin may."""

import ast
import importlib
from pathlib import Path

import pytest

EXAMPLES = sorted(Path(__file__).parents[2].glob("examples/plugins/*.py"))
PUBLIC = ("graftwork", "graftwork.api", "graftwork.layers", "graftwork_server.api")


def is_public(module, name=None):
    if not module.startswith("graftwork") or f"{module}.{name}" in PUBLIC:
        return True
    return module in PUBLIC and name in (None, *importlib.import_module(module).__all__)


def private_names(source):
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names):
                yield from (one.name for one in names if not is_public(one.name))
            case ast.ImportFrom(module, names):
                yield from (one.name for one in names if not is_public(module, one.name))
            case ast.Attribute(ast.Name("layers"), name):
                yield from [] if is_public("graftwork.layers", name) else [name]
            case ast.Attribute(owner, name) if ast.unparse(owner) != "self":
                yield from [name] if name.startswith("_") and not name.endswith("__") else []


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_is_public_documented_and_tested(path):
    assert not list(private_names(path.read_text()))
    assert f"({path.name})" in path.with_name("README.md").read_text()
    assert Path(__file__).with_name(f"test_{path.name}").exists()


@pytest.mark.parametrize(
    "source",
    [
        "import graftwork.registry",
        "from graftwork import runner",
        "from graftwork.api.options import OptionInfo",
        "from graftwork_cache_radix import RadixOptions",
        "layers.cuts.Cut",
        "self.engine._client",
    ],
)
def test_the_check_finds_a_private_name(source):
    assert list(private_names(source))
