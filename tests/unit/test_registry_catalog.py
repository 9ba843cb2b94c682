"""Our own plugins, as installed: what core says of them, and what finding them costs."""

import subprocess
import sys

import pytest

from graftwork.registry import Registry, catalog
from graftwork.registry.options import declared_options
from graftwork.registry.setup import COMMAND_KINDS
from tools.members import all_members, installed_with

EXTRAS = ("cuda", "rocm", "npu", "xpu", "hpu", "all")
PLUGINS = sorted({m.name for m in installed_with(*EXTRAS)} - {"graftwork-core"})


@pytest.fixture(scope="module")
def registry():
    return Registry()


def test_the_catalog_lists_every_plugin_in_the_repository():
    assert set(catalog.PACKAGES) == set(all_members()) - {"graftwork-core"}


@pytest.mark.parametrize("package", PLUGINS)
def test_the_catalog_says_what_a_plugin_declares(registry, package):
    assert package not in registry.failures
    declared = {}
    for entry in (entry for entry in registry if entry.package == package):
        declared.setdefault(entry.kind.name, set()).update([entry.name, *entry.provider.aliases])
        if entry.provider.options and entry.kind.name not in COMMAND_KINDS:
            for option in declared_options(entry.provider.options):
                declared.setdefault("options", set()).update([option.name, *option.info.aliases])
    assert {key: set(names) for key, names in catalog.PACKAGES[package].items()} == declared


def test_the_storage_options_are_those_of_tiers(registry):
    tiers = [entry.provider.options for entry in registry.entries("tier")]
    declared = {option.name for options in tiers for option in declared_options(options)}
    assert set(catalog.STORAGE_OPTIONS) <= declared


def test_preference_lists_name_only_providers_that_exist(registry):
    platforms = [entry.provider for entry in registry.entries("platform")]
    for preferences in (catalog.DEFAULTS, *(platform.prefers for platform in platforms)):
        for role, names in preferences.items():
            kind = role.removeprefix("prefill_").removeprefix("decode_")
            assert [name for name in names if not catalog.packages_with(kind, name)] == []


def test_importing_graftwork_and_finding_the_plugins_load_nothing_heavy():
    script = """
import sys
import graftwork
from graftwork.registry import Setup

problems = [entry.problem for entry in Setup({}).registry]
assert problems
print(*{"fastapi", "torch", "transformers", "triton"} & sys.modules.keys())
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == []
