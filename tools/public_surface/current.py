"""Reads the public surface from the code."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from importlib import import_module
from itertools import chain
from typing import Any

import msgspec

from graftwork import Engine
from graftwork.api.hookspecs import Hooks
from graftwork.cli import config as config_file
from graftwork.cli.dispatch import LineOptions
from graftwork.cli.listing import ListingOptions
from graftwork.frontend.intake.sampling import SamplingParams
from graftwork.registry import Setup, catalog, sglang
from graftwork.registry.kinds import KINDS
from graftwork.registry.options import declared_options
from graftwork.registry.settings import CORE_OPTIONS
from graftwork_cache_hierarchical import _format as kv_page
from graftwork_commands_batch import results as batch_results
from graftwork_commands_bench import report as bench_results
from graftwork_loaders_standard import sharded
from graftwork_server.api import Access, RoutesContext, ServerOptions, Service
from tools.members import ROOT, all_members, installed_with, read_project
from tools.public_surface import Surface
from tools.public_surface.python import Part, class_parts, module_parts, signature_facts
from tools.public_surface.values import value_parts

MODULES = (
    "graftwork",
    "graftwork.api",
    "graftwork.layers",
    "graftwork.testing",
    "graftwork_server.api",
    "graftwork_server.testing",
)
FORMAT_VERSIONS = {
    "sharded_state": sharded.VERSION,
    "kv_page": kv_page.VERSION,
    "batch_results": batch_results.VERSION,
    "bench_results": bench_results.VERSION,
    "config_file": int(config_file.VERSION),
}


def current_surface() -> Surface:
    setup = Setup({})
    surface: Surface = defaultdict(set)
    for name, facts in chain(_python(), _providers(setup), _routes(setup), _formats(), _packages()):
        surface[name] |= facts
    return dict(surface)


def _python() -> Iterator[Part]:
    for name in MODULES:
        yield from module_parts(import_module(name), has_contracts=name.endswith(".api"))
    exported = vars(import_module("graftwork.api")).values()
    for name, member in vars(Engine).items():
        result: Any = getattr(getattr(member, "fget", member), "__annotations__", {}).get("return")
        is_ours = inspect.isclass(result) and result.__module__.startswith("graftwork")
        if is_ours and result not in exported and not name.startswith("_"):
            parts = class_parts(f"graftwork.Engine.{name} result", result)
            yield from (part for part in parts if not part[0].endswith("result()"))
    yield from value_parts("sampling_params", SamplingParams)
    for kind in KINDS.values():
        facts = signature_facts(getattr(Hooks, kind.hook))
        yield f"hook {kind.hook}", {*facts, f"gives the kind {kind.name}"}


def _providers(setup: Setup) -> Iterator[Part]:
    for sections in catalog.PACKAGES.values():
        for section, names in sections.items():
            yield from (
                (f"{'option' if section == 'options' else section} {n}", set()) for n in names
            )
    for name, flag in sglang.FLAGS.items():
        if flag.treatment == "ignored":
            yield f"option {name}", set()
    for options_class in (*CORE_OPTIONS, LineOptions):
        yield from _options("option", options_class)
    yield from _options("command plugins", ListingOptions)
    # Only these are in every development install.
    packages = {member.name for member in installed_with("cuda", "all")}
    for entry in (entry for entry in setup.registry if entry.package in packages):
        record, is_command = entry.provider, entry.kind.name == "command"
        if record.options:
            yield from _options(f"command {entry.name}" if is_command else "option", record.options)
        if is_command:
            words = list(enumerate(getattr(record, "positionals", ())))
            facts = {fact for i, n in words for fact in (f"{n} is word {i}", f"needs {n}")}
            takes_flags = getattr(record, "engine_flags", True)
            yield (
                f"command {entry.name}",
                facts | ({"takes engine flags"} if takes_flags else set()),
            )


def _options(scope: str, options_class: type) -> Iterator[Part]:
    for option in declared_options(options_class):
        bounds = {">=": option.info.minimum, "<=": option.info.maximum}
        demands = {f"needs {sign} {limit}" for sign, limit in bounds.items() if limit is not None}
        for name in (option.name, *option.info.aliases):
            yield from value_parts(f"{scope} {name}", option.annotation)
            yield f"{scope} {name}", {f"= {option.default!r}", *demands}


def _routes(setup: Setup) -> Iterator[Part]:
    context, levels = RoutesContext(service=Service(ServerOptions())), list(Access)
    for entry in (e for e in setup.registry.entries("routes") if e.package in catalog.PACKAGES):
        provider = setup.build(entry, context)
        for router in provider.routers():
            # Whoever may call it now must still be able to.
            level = levels.index(getattr(router, "access", Access.API_KEY))
            callers = {f"admits whom {stricter.name} does" for stricter in levels[level:]}
            for route in router.routes:
                yield from ((f"route {method} {route.path}", callers) for method in route.methods)
                for body in _bodies(route.endpoint, type(provider), set()):
                    yield from value_parts(f"route {route.path} body", body)


def _bodies(function: Callable[..., object], owner: type, seen: set[object]) -> Iterator[type]:
    """The structs called `...Body` that it names, or that what it calls in its module does."""
    seen.add(function)
    for name in function.__code__.co_names:
        value = function.__globals__.get(name) or vars(owner).get(name)
        if name.endswith("Body") and inspect.isclass(value) and issubclass(value, msgspec.Struct):
            yield value
        elif inspect.isfunction(value) and value.__module__ == function.__module__:
            yield from _bodies(value, owner, seen) if value not in seen else ()


def _packages() -> Iterator[Part]:
    yield from ((f"package {name}", set()) for name in all_members())
    extras = read_project(ROOT)["project"]["optional-dependencies"]
    yield from ((f"extra {name}", set()) for name in extras)


def _formats() -> Iterator[Part]:
    for name, latest in FORMAT_VERSIONS.items():
        yield f"format {name}", {f"has version {number}" for number in range(1, latest + 1)}
    yield from value_parts("format sharded_state manifest", sharded.Manifest)
    yield from value_parts("format batch_results row", batch_results.Row)
