"""The few lists that must name every member."""

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tools.members import ROOT, all_members, installed_with, read_project

PROJECT = read_project(ROOT)
MEMBERS = all_members()


def lines_of(name):
    lines = (ROOT / name).read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def test_the_meta_package_offers_every_member_under_its_own_name():
    extras = PROJECT["project"]["optional-dependencies"].values()
    offered = {line for group in (PROJECT["project"]["dependencies"], *extras) for line in group}
    expected = {f"{m.name} @ {{root:uri}}/{m.path.relative_to(ROOT)}" for m in MEMBERS.values()}
    assert offered == expected


def test_each_extra_brings_the_members_that_its_members_require():
    for extra in PROJECT["project"]["optional-dependencies"]:
        brought = installed_with(extra)
        required = {line for member in brought for line in member.requires} & MEMBERS.keys()
        assert required <= {member.name for member in brought}, extra


def test_uv_has_a_source_for_every_member():
    assert PROJECT["tool"]["uv"]["sources"] == {name: {"workspace": True} for name in MEMBERS}


def test_the_import_linter_sees_every_member():
    modules = {member.module for member in MEMBERS.values()}
    assert set(PROJECT["tool"]["importlinter"]["root_packages"]) == modules


def test_a_development_install_has_every_member_that_runs_without_a_gpu():
    editable = {line for line in lines_of("requirements-dev.txt") if line.startswith("-e ")}
    expected = {f"-e ./{member.path.relative_to(ROOT)}" for member in installed_with("cuda", "all")}
    assert expected <= editable


def test_every_library_that_ci_asks_for_is_pinned_within_its_range():
    pins = {
        canonicalize_name(pin.name): next(iter(pin.specifier)).version
        for pin in map(Requirement, lines_of("constraints.txt"))
    }
    lines = [line for member in installed_with("cuda", "all") for line in member.requires]
    lines += lines_of("requirements-dev.txt")
    for line in lines:
        if not line.startswith(("-e ", "graftwork-")):
            requirement = Requirement(line)
            assert pins[canonicalize_name(requirement.name)] in requirement.specifier, line


def test_every_member_is_marked_as_typed():
    assert [m.name for m in MEMBERS.values() if not (m.path / m.module / "py.typed").exists()] == []
