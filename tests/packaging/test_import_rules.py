"""The contract that `make lint` holds every member's imports to."""

import pytest
from grimp import ImportGraph

from tools.declared_imports import DeclaredImports
from tools.members import ROOT, all_members, read_project


@pytest.mark.parametrize(
    ("importer", "imported", "allowed"),
    [
        ("graftwork_server", "graftwork", True),
        ("graftwork_server", "fastapi", True),
        ("graftwork_server", "graftwork.frontend.engine", False),
        ("graftwork_cache_radix", "graftwork.api", True),
        ("graftwork_cache_radix", "graftwork.api.cache", False),
        ("graftwork_cache_radix", "graftwork.registry", False),
        ("graftwork_cache_radix", "heapq", True),
        ("graftwork_cache_radix", "zmq", True),
        ("graftwork_cache_radix", "fastapi", False),
        ("graftwork_cache_radix", "graftwork_cache_none", False),
        ("graftwork_attention_triton", "graftwork_kernels_triton", True),
        ("graftwork_commands_batch", "graftwork_server.api", True),
        ("graftwork_commands_batch", "graftwork_server.app", False),
        ("graftwork_commands_chat", "graftwork_server.api", False),
        ("graftwork.runner", "graftwork_cache_radix", False),
        ("graftwork.runner", "pytest", False),
        ("graftwork.testing.base", "pytest", True),
    ],
)
def test_an_import_needs_to_be_public_or_declared(importer, imported, allowed):
    graph = ImportGraph()
    for member in all_members().values():
        graph.add_module(member.module)
    graph.add_import(importer=importer, imported=imported)
    contracts = read_project(ROOT)["tool"]["importlinter"]["contracts"]
    options = next(c for c in contracts if c["type"] == "declared_imports")
    assert DeclaredImports("imports", {}, options).check(graph, verbose=False).kept == allowed
