"""A folder of installed plugins that a test fills, in place of the real ones."""

import importlib
import sys
import textwrap

import importlib_metadata

from graftwork.api import hookimpl
from graftwork.registry.kinds import KINDS

HEADER = """
from dataclasses import dataclass
from graftwork.api import Provider, hookimpl, option
"""


class Site:
    def __init__(self, path):
        self.path = path
        self.packages = []
        """In the order in which their entry points are listed."""

    def install(self, package, source):
        module = package.replace("-", "_")
        (self.path / f"{module}.py").write_text(HEADER + textwrap.dedent(source))
        info = self._info(package)
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[graftwork]\n{package}-entry = {module}\n")
        self.packages.append(package)
        importlib.invalidate_caches()

    def install_policy(self, package, name):
        self.install(
            package,
            f"""
            @hookimpl
            def graftwork_scheduling_policies():
                yield Provider({name!r}, dict)
            """,
        )

    def entry_points(self, group):
        found = (importlib_metadata.Distribution.at(self._info(name)) for name in self.packages)
        return [point for dist in found for point in dist.entry_points.select(group=group)]

    def _info(self, package):
        return self.path / f"{package.replace('-', '_')}-1.dist-info"


def empty_site(tmp_path, monkeypatch):
    """The body of a fixture."""
    site = Site(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(importlib_metadata, "entry_points", site.entry_points)
    yield site
    for package in site.packages:
        sys.modules.pop(package.replace("-", "_"), None)


def offering(kind, *providers):
    """A plugin object with these providers of one kind."""
    return type("Acme", (), {KINDS[kind].hook: hookimpl(lambda self: providers)})()
