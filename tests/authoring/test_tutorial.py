"""Follows the tutorial of docs/plugins.md, with the files and commands that it shows."""

import json
import re
import shlex
from itertools import pairwise

import pytest

from graftwork_commands_new_plugin.command import FAMILIES
from graftwork_commands_new_plugin.rendering import templates
from tests.support.engines import GREEDY, small_engine
from tests.support.outside_plugins import install, python, run_its_tests, search_path
from tests.support.servers import Server
from tools.members import ROOT

PAGE = (ROOT / "docs" / "plugins.md").read_text("utf-8")
BLOCKS = re.findall(r"(?ms)^```(\w+)\n(.*?)^```", PAGE)


def command(start):
    [line] = [text for language, text in BLOCKS if language == "sh" and text.startswith(start)]
    return shlex.split(line)


@pytest.fixture
def project(tmp_path):
    for text in (text for language, text in BLOCKS if language in ("python", "toml")):
        file = tmp_path / "project" / re.match(r"# (\S+)\n", text)[1]
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    return tmp_path / "project"


def repeats_a_pair(result):
    pairs = list(pairwise(result["output_ids"]))
    return len(set(pairs)) < len(pairs)


def test_its_code_works_without_a_package(project, tiny_llama, monkeypatch):
    monkeypatch.syspath_prepend(project)
    params = GREEDY | {"max_new_tokens": 12, "logit_bias": {5: 100}}
    with small_engine(tiny_llama, plugins=["no_repeat"], no_repeat_size=2) as engine:
        assert repeats_a_pair(engine.generate("la", params))
        assert not repeats_a_pair(engine.generate("la", params, logit_processors=["no_repeat"]))


@pytest.mark.full
def test_it_leads_from_an_empty_folder_to_a_served_plugin(project, tmp_path, monkeypatch):
    install(target := tmp_path / "site", project)
    assert " passed" in run_its_tests(project, target)
    assert "no_repeat" in python("-m", "graftwork", "plugins", cwd=tmp_path, target=target)

    monkeypatch.setenv("PYTHONPATH", search_path(target))
    _, _, _, model, *flags = command("graftwork serve")
    _, url, _, body = command("curl")
    path, request = url.partition("30000")[2], json.loads(body)
    with Server(tmp_path, model, *flags) as server:
        assert not repeats_a_pair(server.ready().call(path, **request))
        del request["logit_processors"]
        assert repeats_a_pair(server.call(path, **request))


def test_the_table_of_families_is_the_commands():
    table = PAGE.partition("| Family | Kinds |")[2].partition("\n\n")[0]
    assert set(re.findall(r"`(\w+)`", table)) == {*FAMILIES, *templates()}
    assert [f for f, kind in FAMILIES.items() if f"| `{f}` | `{kind}`" not in table] == []
