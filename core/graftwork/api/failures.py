"""Finds the provider behind an exception from its traceback, so that no call needs a wrapper."""

import traceback
import weakref
from contextlib import suppress
from types import FrameType
from typing import NamedTuple


class _Built(NamedTuple):
    name: str
    module: str


_built: dict[int, _Built] = {}
"""By the `id` of each live provider, which need not be hashable."""


def remember(provider: object, name: str) -> None:
    with suppress(TypeError):  # It takes no weak reference, so it has none of our base classes.
        weakref.finalize(provider, _built.pop, id(provider), None)
        _built[id(provider)] = _Built(f"the {name}", type(provider).__module__)


def name_of(provider: object) -> str | None:
    return built.name if (built := _built.get(id(provider))) else None


def name_failure(error: BaseException) -> str:
    """Its type and origin, without its message: "KeyError in the model 'mine' (acme)".

    "while using" adds the other providers that the failing code held, as one of them may have
    returned nonsense.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][::-1]
    culprits: set[str] = set()
    suspects: set[str] = set()
    for depth, frame in enumerate(frames):
        culprits = _running(frame, frames[depth + 1 :])
        suspects = (suspects or _held(frame)) - culprits
        if culprits:
            break
    parts = (("in", culprits), ("while using", suspects))
    clauses = [f"{word} {' or '.join(sorted(names))}" for word, names in parts if names]
    return " ".join([type(error).__name__, *clauses])


def _running(frame: FrameType, callers: list[FrameType]) -> set[str]:
    """The provider whose code this is, or those that it could be."""
    if name := name_of(frame.f_locals.get("self")):
        return {name}
    owners = _nearest_to(str(frame.f_globals.get("__name__")))
    callers_names = (name_of(caller.f_locals.get("self")) for caller in callers)
    return next(({name} for name in callers_names if name in owners), owners)


def _held(frame: FrameType) -> set[str]:
    """The providers among its variables and those of its `self`, or else their streams' owners."""
    attributes = getattr(frame.f_locals.get("self"), "__dict__", {})
    values = [*frame.f_locals.values(), *attributes.values()]
    modules = {str(type(value).__module__) for value in values}
    names = set(filter(None, map(name_of, values))) or set().union(*map(_nearest_to, modules))
    # Nearly everything holds the platform, so that says nothing.
    return {name for name in names if not name.startswith("the platform ")}


def _nearest_to(module: str) -> set[str]:
    """The providers whose classes lie nearest to this module, if it is a plugin's."""
    providers = [] if module.partition(".")[0] == "graftwork" else _built.copy().values()
    while module:
        if names := {one.name for one in providers if f"{one.module}.".startswith(f"{module}.")}:
            return names
        module = module.rpartition(".")[0]
    return set()
