"""An import-linter contract that reads each member's dependencies from its `pyproject.toml`."""

import sys
from collections.abc import Iterator
from importlib.metadata import packages_distributions
from typing import Any, cast

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, fields, output
from importlinter.application import contract_utils
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tools.members import Member, all_members


class DeclaredImports(Contract):
    """A member may import what it requires, and what the members that it requires do.

    Of a package that has `public` subpackages, the others see only those and its top level.
    `ignored_imports` lists the exceptions.
    """

    public = fields.ListField(subfield=fields.StringField())
    ignored_imports = fields.SetField(subfield=fields.ImportExpressionField())

    def check(self, graph: ImportGraph, verbose: bool, **kwargs: Any) -> ContractCheck:
        contract_utils.remove_ignored_imports(
            graph, cast(Any, self.ignored_imports), contract_utils.AlertLevel.NONE
        )
        members, owners = all_members(), packages_distributions()
        problems = []
        for member in members.values():
            declared = _declared(member, members)
            for importer, imported in _imports_leaving(graph, member.module):
                top = imported.partition(".")[0]
                if self._is_private(imported):
                    allowed, rule = False, f"is private to {top}"
                elif top == "graftwork":
                    continue
                else:
                    guess = f"{top}-python"  # A usual name, for one that isn't installed.
                    names = {canonicalize_name(name) for name in (top, guess, *owners.get(top, ()))}
                    allowed = top in sys.stdlib_module_names or bool(names & declared)
                    rule = f"{member.name} does not declare"
                if not allowed:
                    problems.append(f"{importer} imports {imported}, which {rule}.")
        return ContractCheck(kept=not problems, metadata={"problems": problems})

    def render_broken_contract(self, check: ContractCheck) -> None:
        for problem in check.metadata["problems"]:
            output.print_error(problem, bold=False)

    def _is_private(self, module: str) -> bool:
        public = cast(list[str], self.public)
        top = module.partition(".")[0]
        is_guarded = any(name.startswith(f"{top}.") for name in public)
        return is_guarded and module not in (top, *public)


def _declared(member: Member, members: dict[str, Member]) -> set[str]:
    names: set[str] = {canonicalize_name(Requirement(line).name) for line in member.requires}
    return names.union(*(_declared(members[name], members) for name in names & members.keys()))


def _imports_leaving(graph: ImportGraph, package: str) -> Iterator[tuple[str, str]]:
    inside = {package, *graph.find_descendants(package)}
    for importer in sorted(inside):
        for imported in sorted(graph.find_modules_directly_imported_by(importer) - inside):
            yield importer, imported
