"""Reads a class's members and their docstrings from its source, and says which are promised."""

import ast
import inspect
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

INTERNAL = "Internal."
"""Starts the docstring of a member that only Graftwork's own code may use."""


@dataclass(frozen=True, kw_only=True)
class Member:
    name: str
    declaration: str
    doc: str
    is_required: bool = False


def is_promised(cls: type, name: str) -> bool:
    """A suite promises only what has a docstring. Other classes promise all that isn't internal."""
    docs = [one.doc for base in cls.__mro__ for one in members(base) if one.name == name]
    if any(base.__name__ == "Contract" for base in cls.__mro__):
        return any(docs) and not name.startswith("test_")
    return not any(doc.startswith(INTERNAL) for doc in docs)


def docstring(cls: type) -> str:
    """Its own, and not one that it inherits or that `dataclass` makes up."""
    node = _definition(cls)
    return (ast.get_docstring(node) or "") if node else ""


@cache
def members(cls: type) -> Sequence[Member]:
    """Those that it defines itself, with the attributes that its constructor documents."""
    node = _definition(cls)
    found = _read(node.body if node else [])
    return [one for one in found if one.name == "__call__" or not one.name.startswith("_")]


def call(target: Any) -> Member:
    """How a function or a class is called, if its source spells that out."""
    name = target.__name__
    if inspect.isclass(target):
        body, function = getattr(_definition(target), "body", ()), "__init__"
    else:
        body, function = _body(target.__module__), name
    for node in body:
        if isinstance(node, ast.FunctionDef) and node.name == function:
            one = _method(node)
            shown = one.declaration.replace(function, name, 1).removesuffix(" -> None")
            return Member(name=name, declaration=shown, doc=one.doc)
    return Member(name=name, declaration="", doc="")


def aliases(module: str) -> Sequence[Member]:
    """What a module assigns at its top level."""
    return list(_read([node for node in _body(module) if not isinstance(node, ast.FunctionDef)]))


def _read(body: Sequence[ast.stmt]) -> Iterator[Member]:
    for node, following in pairwise([*body, ast.Pass()]):
        doc = _text(following)
        match node:
            case ast.AnnAssign(target, annotation, value):
                name = ast.unparse(target).removeprefix("self.")
                shown = f"{name}: {ast.unparse(annotation)}"
                shown += f" = {ast.unparse(value)}" if isinstance(value, ast.Constant) else ""
                yield Member(name=name, declaration=shown, doc=doc, is_required=not value)
            case ast.Assign([target], value):
                name = ast.unparse(target).removeprefix("self.")
                yield Member(name=name, declaration=f"{name} = {ast.unparse(value)}", doc=doc)
            case ast.FunctionDef("__init__"):
                yield from (attribute for attribute in _read(node.body) if attribute.doc)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                yield _method(node)


def _method(node: ast.FunctionDef | ast.AsyncFunctionDef) -> Member:
    marks = [ast.unparse(mark).partition("(")[0] for mark in node.decorator_list]
    arguments = ast.unparse(node.args).removeprefix("self").removeprefix("cls").removeprefix(", ")
    result = ast.unparse(node.returns or ast.Constant(None))
    name = node.name
    if "pytest.fixture" in marks:
        declaration = f"fixture {name}"
    elif "property" in marks:
        declaration = f"{name}: {result}"
    else:
        declaration = f"{'classmethod ' * ('classmethod' in marks)}{name}({arguments}) -> {result}"
    doc, is_required = ast.get_docstring(node) or "", "abstractmethod" in marks
    return Member(name=name, declaration=declaration, doc=doc, is_required=is_required)


def _text(node: ast.stmt) -> str:
    match node:
        case ast.Expr(ast.Constant(str(text))):
            return text
    return ""


def _definition(cls: type) -> ast.ClassDef | None:
    classes = (node for node in _body(cls.__module__) if isinstance(node, ast.ClassDef))
    return next((node for node in classes if node.name == cls.__name__), None)


@cache
def _body(module: str) -> Sequence[ast.stmt]:
    is_ours = module.startswith("graftwork")
    return ast.parse(inspect.getsource(sys.modules[module])).body if is_ours else ()
