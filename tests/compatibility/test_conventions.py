"""The rules that keep the plugin API uniform, and able to grow."""

import dataclasses
import inspect
import re

import pytest

from graftwork import api, testing
from graftwork.registry.kinds import KINDS
from tools.definitions import is_promised
from tools.hooks_reference import contract_of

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


def test_only_what_is_documented_for_plugins_is_promised():
    assert is_promised(api.ModelContext, "kernels")
    assert not is_promised(api.ModelContext, "offload")
    assert is_promised(testing.CacheContract, "build")
    assert not is_promised(testing.CacheContract, "checked")
