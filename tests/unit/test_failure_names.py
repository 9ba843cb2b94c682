"""Whom a traceback blames. The providers are in modules of their own, as in a real package."""

import gc

import pytest

from graftwork.api import Context, name_failure
from graftwork.api.failures import remember

PACKAGE = {
    "acme.model": """
class Model:
    def __init__(self, kernels): self.kernels = kernels
    def forward(self): return self.kernels.linear() + 1
    def help(self, helper): helper()
""",
    "acme.kernels.backend": """
class Kernels:
    __hash__ = None
    def __init__(self, linear): self._linear = linear
    def linear(self): return self._linear()
""",
    "acme.kernels.fused": "def fused(): raise KeyError('private')",
    "acme.util": "def helper(): raise KeyError('private')",
}


@pytest.fixture
def acme():
    names = {}
    for module, source in PACKAGE.items():
        exec(source, scope := {"__name__": module})
        names |= scope
    return names


def build(acme, linear):
    model = acme["Model"](acme["Kernels"](linear))
    remember(model, "model")
    remember(model.kernels, "kernels")
    return model


def named(work, *arguments):
    try:
        work(*arguments)
    except Exception as error:
        # From the frame below this one: other tests' providers live in the package `tests`.
        return name_failure(error.with_traceback(error.__traceback__.tb_next))
    pytest.fail("It raised nothing.")


def test_the_innermost_provider_is_blamed(acme):
    assert named(build(acme, {}.popitem).forward) == "KeyError in the kernels"


def test_a_bad_result_makes_its_source_a_suspect(acme):
    assert named(build(acme, str).forward) == "TypeError in the model while using the kernels"


def test_a_function_belongs_to_the_nearest_provider_or_else_to_its_caller(acme):
    model = build(acme, int)
    assert named(model.help, acme["fused"]) == "KeyError in the kernels"
    assert named(model.help, acme["helper"]) == "KeyError in the model"
    assert named(acme["helper"]) == "KeyError in the kernels or the model"


def test_nobody_is_blamed_for_core_or_kept_alive(acme):
    build(acme, int)
    gc.collect()
    assert named(acme["helper"]) == "KeyError"
    assert named(Context().build, "any") == "LookupError"
