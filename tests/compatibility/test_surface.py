"""The public surface only grows, and the check that says so tells breaks from additions."""

from types import ModuleType
from typing import Annotated, Any, Literal

import pytest
from msgspec import Meta, defstruct

from tools.public_surface import breaks, read
from tools.public_surface.current import current_surface
from tools.public_surface.python import module_parts
from tools.public_surface.values import value_parts

MODULE = """
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

__all__ = ["load", "Mode", "Refusal", "Context", "Policy"]

Mode = Literal["mean", "last"]

def load(path, lazy=False): ...

class Refusal(ValueError): ...

@dataclass(kw_only=True)
class Context:
    size: int
    def __add__(self, other): ...

class Policy(ABC):
    def __init__(self, context): self.context = context
    @abstractmethod
    def add(self, request): ...
    def served(self): ...
"""


def test_nothing_in_the_snapshot_is_broken():
    assert list(breaks(read(), current_surface())) == [], "See Compatibility in docs/plugins.md."


def surface_of(source):
    exec(source, vars(module := ModuleType("acme")))
    return dict(module_parts(module, has_contracts=True))


@pytest.mark.parametrize(
    ("old", "new", "found"),
    [
        ("load", "read", "acme.load() is gone"),
        ('"mean", "last"', '"mean"', "acme.Mode has lost: takes 'last'"),
        ("__add__", "_add", "has lost: has __add__"),
        ("def load", "async def load", "has lost: is not async"),
        ("path, lazy", "file, lazy", "has lost: path"),
        ("path, lazy", "path, *, lazy", "has lost: lazy is argument 1"),
        ("path, lazy", "path, mode=0, lazy", "has lost: lazy is argument 1"),
        ("lazy=False", "lazy=True", "has lost: lazy = False"),
        ("lazy=False", "lazy=False, *, mode", "now needs mode"),
        ("(ValueError)", "(RuntimeError)", "has lost: is a ValueError"),
        ("size: int", "size: int; seed: int", "acme.Context() now needs seed"),
        ("self.context =", "self._context =", "has lost: has context"),
        ("def served", "@abstractmethod\n    def served", "now needs subclasses to define served"),
        ("self, request", "self, request, now=0", "now needs overrides to take now"),
        ("__all__ = [", 'def save(): ...\n__all__ = ["save", ', None),
        ('"mean", "last"', '"mean", "max", "last"', None),
        ("path, lazy=False", "path=None, lazy=False, mode=0", None),
        ("size: int", "seed: int = 0; size: int", None),
        ("def served", "def retracted(self, request): ...\n    def served", None),
        ("@abstractmethod", "", None),
    ],
)
def test_a_change_to_python(old, new, found):
    assert old in MODULE
    problems = "\n".join(breaks(surface_of(MODULE), surface_of(MODULE.replace(old, new))))
    assert found in problems if found else not problems


def body(**fields):
    struct, surface = defstruct("Body", [(k, *v) for k, v in fields.items()], kw_only=True), {}
    for name, facts in value_parts("body", struct):
        surface.setdefault(name, set()).update(facts)
    return surface


@pytest.mark.parametrize(
    ("narrow", "wide"),
    [
        (body(), body(n=(int, 1))),
        (body(n=(int,)), body(n=(int, 1))),
        (body(stop=(str,)), body(stop=(str | list[str],))),
        (body(stop=(str,)), body(stop=(Any,))),
        (body(mode=(Literal["a"],)), body(mode=(Literal["a", "b"],))),
        (body(n=(Annotated[int, Meta(ge=1)],)), body(n=(Annotated[int, Meta(ge=0)],))),
        (body(n=(Annotated[int, Meta(le=9)],)), body(n=(Annotated[int, Meta(le=10)],))),
        (body(n=(Annotated[int, Meta(le=9)],)), body(n=(int,))),
    ],
)
def test_accepted_values_may_widen_but_not_narrow(narrow, wide):
    assert not list(breaks(narrow, wide))
    assert list(breaks(wide, narrow))
