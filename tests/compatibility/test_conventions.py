"""The rules that keep the plugin API uniform, and able to grow."""

import dataclasses
import inspect
import re

import pytest

from graftwork import api, layers, testing
from graftwork.registry.kinds import KINDS
from tools.definitions import is_promised, members
from tools.hooks_reference import contract_of
from tools.members import ROOT

CLASSES = [value for name in api.__all__ if inspect.isclass(value := getattr(api, name))]


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_a_hook_is_the_plural_of_its_contract(kind):
    contract, context = contract_of(kind)
    words = re.sub(r"(?<=.)(?=[A-Z][a-z])", "_", contract.__name__).lower()
    plurals = (words, f"{words}s", f"{words[:-1]}ies")
    assert kind.hook.removeprefix("graftwork_") in plurals
    stem = context.__name__.removesuffix("Context").lower()
    assert stem in kind.name.replace("_", "")


def test_every_record_can_gain_a_field():
    assert [cls for cls in CLASSES if issubclass(cls, tuple)] == []
    contexts = [cls for cls in CLASSES if issubclass(cls, api.Context)]
    assert len(contexts) > 20
    assert all(field.kw_only for cls in contexts for field in dataclasses.fields(cls))


@pytest.mark.parametrize("module", [api, layers], ids=["api", "layers"])
def test_a_public_name_is_used_by_a_plugin_or_is_the_type_of_what_one_gets(module):
    folders = (ROOT / "plugins", ROOT / "server", ROOT / "examples")
    source = "\n".join(file.read_text("utf-8") for top in folders for file in top.rglob("*.py"))
    short = module.__name__.removeprefix("graftwork.")
    uses = re.findall(rf"from graftwork\.{short} import (?:\([^)]*|.*)|\b{short}\.\w+", source)
    classes = filter(inspect.isclass, (*CLASSES, *vars(layers).values()))
    uses += [m.declaration for cls in classes for m in members(cls) if is_promised(cls, m.name)]
    uses += [contract_of(kind)[1].__name__ for kind in KINDS.values()]
    assert set(module.__all__) - set(re.findall(r"\w+", " ".join(uses))) == set()


def test_only_what_is_documented_for_plugins_is_promised():
    assert is_promised(api.ModelContext, "kernels")
    assert not is_promised(api.ModelContext, "offload")
    assert is_promised(testing.CacheContract, "build")
    assert not is_promised(testing.CacheContract, "checked")
