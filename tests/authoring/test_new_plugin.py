"""`graftwork new-plugin`: what it refuses, and one package from the command to its tests."""

import json
import re
import tomllib
from pathlib import Path

import pytest

from graftwork.cli import main
from graftwork.registry.kinds import KINDS
from graftwork_commands_new_plugin.command import FAMILIES, kind_of
from graftwork_commands_new_plugin.rendering import render, templates
from tests.support.outside_plugins import install, python, run_its_tests
from tools.members import ROOT


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_new_plugin_installs_is_listed_and_passes_its_tests(tmp_path, capsys):
    assert main(["new-plugin", "schedulers", "Short-first"]) == 0
    assert "--schedule-policy Short-first" in capsys.readouterr().out
    project, target = tmp_path / "Short-first", tmp_path / "site"
    install(target, project)
    assert (target / "graftwork_plugin_short_first" / "py.typed").exists()
    listing = python("-m", "graftwork", "plugins", "--json", cwd=tmp_path, target=target)
    [found] = [row for row in json.loads(listing)["providers"] if row["name"] == "Short-first"]
    assert (found["kind"], found["usable"], found["default"]) == ("policy", True, False)
    assert re.search(r"\d\d passed", run_its_tests(project, target))


def test_every_family_and_every_hook_has_a_template():
    families = {path.name for path in (ROOT / "plugins").iterdir()}
    assert {FAMILIES.get(family, family) for family in families} <= set(templates())
    assert set(map(kind_of, templates())) == set(KINDS)


@pytest.mark.parametrize("template", templates())
def test_a_template_is_python_for_the_right_hook_and_requires_nothing(template):
    files = render(template, "a-b").files
    for name in filter(lambda name: name.endswith(".py"), files):
        compile(files[name], name, "exec")
    assert f"def {KINDS[kind_of(template)].hook}(" in files["graftwork_plugin_a_b/__init__.py"]
    assert tomllib.loads(files["pyproject.toml"])["project"]["dependencies"] == []


@pytest.mark.parametrize(
    ("family", "name", "message"),
    [
        ("sheduler", "mine", r"named 'sheduler'\. Choose from: attention, .* schedulers,"),
        ("../package/conftest", "mine", "no family or kind"),
        ("compat", "serve", "graftwork-server already provides"),
        ("schedulers", "fcfs", "graftwork-schedulers-basic already provides 'fcfs'"),
        ("balancer", "shortest_queue", "already provides"),
        ("commands", "plugins", "reserved"),
        ("cache", "auto", "reserved"),
        *(
            ("cache", name, "Start with a letter")
            for name in ("", "../up", "2q", 'a"b', "é", "a\n")
        ),
        ("cache", "a" * 300, "can't be written"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_writes_nothing(family, name, message, tmp_path, capsys):
    assert main(["new-plugin", family, name]) == 2
    assert re.search(message, capsys.readouterr().err)
    assert list(tmp_path.iterdir()) == []


def test_only_an_empty_folder_is_written_into(capsys):
    Path("mine").mkdir()
    assert main(["new-plugin", "tool-parser", "mine"]) == 0
    (edited := Path("mine/README.md")).write_text("My work")
    assert main(["new-plugin", "cache", "mine"]) == 2
    assert "mine exists already" in capsys.readouterr().err
    assert edited.read_text() == "My work"
