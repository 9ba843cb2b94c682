"""Runs the code blocks of the READMEs, with a port that is free."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.servers import Server

ROOT = Path(__file__).parents[2]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks(path, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / path).read_text(), re.M | re.S)


def run(code, directory):
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.full
def test_the_client_talks_to_the_server_that_make_starts(tmp_path):
    [line], (client, _) = blocks("README.md", "sh"), blocks("README.md", "python")
    make = [*shlex.split(line, comments=True), "--dry-run"]
    recipe = subprocess.run(make, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    [model] = re.findall(r'graftwork serve --model-path "(.*)"', recipe)
    with Server(tmp_path, model) as server:
        assert run(client.replace(":30000", f":{server.ready().port}"), tmp_path).strip()


@pytest.mark.full
def test_the_engine_block(tmp_path):
    _, code = blocks("README.md", "python")
    assert run(code, tmp_path).strip()


@pytest.mark.full
def test_the_examples_serve_together(tiny_llama, tmp_path, monkeypatch):
    [line] = blocks("examples/plugins/README.md", "sh")
    variable, *words = shlex.split(line.replace("\\\n", ""))
    assert words[:4] == ["graftwork", "serve", "--model", SMOLLM]
    monkeypatch.setenv("PYTHONPATH", str(ROOT / variable.removeprefix("PYTHONPATH=")), prepend=":")
    with Server(tmp_path, tiny_llama, *words[4:]) as server:
        http = server.ready().http
        http.headers["x-tenant"] = "paid"
        body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8}
        usage = http.post("/v1/chat/completions", json=body).json()["usage"]
        assert http.get("/quota").json()["tokens_left"] == 100_000 - usage["total_tokens"]
        info = http.get("/server_info").json()
        assert (info["schedule_policy"], info["cache_backend"]) == ("fair_share", "fair_cache")
        assert "WARNING" not in server.log


@pytest.mark.full
def test_the_watermark_block():
    [code] = blocks("examples/plugins/README.md", "python")
    assert run(code, ROOT / "examples/plugins").split() == ["True"]
