"""The facts about a Python module's public names and their signatures."""

import dis
import enum
import inspect
from collections.abc import Callable, Collection, Iterator
from types import ModuleType
from typing import Any, Literal, get_args, get_origin

from tools.definitions import is_promised

Part = tuple[str, set[str]]

_PROTOCOLS = (
    *("__call__", "__enter__", "__exit__", "__getitem__", "__len__", "__add__", "__mul__"),
    *("__iter__", "__next__", "__aiter__", "__anext__", "__version__"),
)


def module_parts(module: ModuleType, *, has_contracts: bool = False) -> Iterator[Part]:
    """With `has_contracts`, plugins subclass its classes and core calls their methods."""
    own = (n for n, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__)
    names = getattr(module, "__all__", None) or list(filter(_is_public, own))
    for name in names:
        path, value = f"{module.__name__}.{name}", getattr(module, name)
        if inspect.isclass(value):
            yield from class_parts(path, value, names, is_contract=has_contracts)
        elif inspect.isfunction(value):
            yield f"{path}()", signature_facts(value)
        else:
            choices = get_args(value) if get_origin(value) is Literal else ()
            yield path, {f"takes {choice!r}" for choice in choices}


def class_parts(
    path: str, cls: type, exported: Collection[str] = (), *, is_contract: bool = False
) -> Iterator[Part]:
    package = cls.__module__.partition(".")[0].partition("_")[0]
    ours = [base for base in cls.__mro__ if base.__module__.startswith(package)]
    facts = {f"needs subclasses to define {n}" for n in getattr(cls, "__abstractmethods__", ())}
    bases = cls.__mro__[1:-1]
    public_bases = [b for b in bases if b.__name__ in exported or b.__module__ == "builtins"]
    facts |= {f"is a {base.__name__}" for base in public_bases}
    if issubclass(cls, enum.Enum):
        yield path, facts | {f"{member.name} = {member.value!r}" for member in cls}
        return
    fields = getattr(cls, "__dataclass_fields__", ())
    is_contract = is_contract and not fields
    names = {name for base in ours for name in _members(base) if _is_public(name)}
    hidden = {name for name in names if not is_promised(cls, name)}
    for name in names - hidden:
        facts.add(f"has {name}")
        method: Any = getattr(cls, name, None)
        is_inherited = any(getattr(base, name, None) is method for base in public_bases)
        if _is_written(method) and not is_inherited and name not in fields:
            yield f"{path}.{name}()", signature_facts(method, is_overridden=is_contract)
    if any("__init__" in vars(base) for base in ours) and not getattr(cls, "_is_protocol", False):
        yield f"{path}()", {f for f in signature_facts(cls) if f.split()[0] not in hidden}
    yield path, facts


def signature_facts(function: Callable[..., Any], *, is_overridden: bool = False) -> set[str]:
    facts = {"is async" if inspect.iscoroutinefunction(function) else "is not async"}
    parameters = (p for p in inspect.signature(function).parameters.values() if p.name != "self")
    for index, parameter in enumerate(parameters):
        name, default = parameter.name, parameter.default
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            facts.add(f"takes any {parameter.kind.description}")
            continue
        facts.add(name)
        if parameter.kind is not parameter.KEYWORD_ONLY:
            facts.add(f"{name} is argument {index}")
        if default is parameter.empty:
            facts.add(f"needs {name}")
        elif isinstance(default, bool | int | float | str | None):
            facts.add(f"{name} = {default!r}")
        if is_overridden:  # Even with a default, core would pass it to a method that lacks it.
            facts.add(f"needs overrides to take {name}")
    return facts


def _members(cls: type) -> Iterator[str]:
    yield from vars(cls)
    yield from inspect.get_annotations(cls)
    if inspect.isfunction(constructor := vars(cls).get("__init__")):
        yield from (i.argval for i in dis.get_instructions(constructor) if i.opname == "STORE_ATTR")


def _is_written(method: object) -> bool:
    """As a function, and not made by a decorator such as `pytest.fixture`."""
    return inspect.isfunction(getattr(method, "__func__", method))


def _is_public(name: str) -> bool:
    return name in _PROTOCOLS or not name.startswith(("_", "test_"))
