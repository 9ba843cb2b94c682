"""A generated package of every kind, all installed side by side."""

import json
import re
import shlex
import socket
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch.nn.functional import normalize

from graftwork.cli import main
from graftwork.registry.kinds import KINDS
from graftwork_commands_new_plugin.command import FAMILIES, kind_of
from graftwork_commands_new_plugin.rendering import templates
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import GREEDY
from tests.support.outside_plugins import install, python, run_its_tests, search_path
from tests.support.reference import LOGPROBS, Reference
from tests.support.servers import Server
from tools.members import ROOT

pytestmark = pytest.mark.full

NAMES = {kind: f"my-{kind.replace('_', '-')}" for kind in templates()}
NORM = "model.norm.weight"
PROMPT = [5, 6, 7, 8] * 10


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generated")
    family_of = {kind: family for family, kind in FAMILIES.items()}
    with chdir(folder):
        for kind, name in NAMES.items():
            assert main(["new-plugin", family_of.get(kind, kind), name]) == 0
    return folder


@pytest.fixture(scope="module")
def target(folder):
    install(folder / "site", *(folder / name for name in NAMES.values()))
    return folder / "site"


@pytest.fixture
def serve(target, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", search_path(target))
    monkeypatch.chdir(tmp_path)

    def serve(model, kinds, *flags):
        options = {kind: (KINDS[kind].option or kind).replace("_", "-") for kind in kinds}
        named = [f"--{option}={NAMES[kind]}" for kind, option in options.items()]
        return Server(tmp_path, model, "--max-total-tokens=2048", *named, *flags)

    return serve


def assert_answers_as_transformers_does(server, model, **settings):
    for _ in range(2):
        result = server.call("/generate", input_ids=PROMPT, sampling_params=GREEDY, **LOGPROBS)
        Reference(model).assert_matches(PROMPT, result, **settings)
    return result["meta_info"]


def test_each_is_listed_and_none_changes_a_default(folder, target):
    before, after = (
        json.loads(python("-m", "graftwork", "plugins", "--json", cwd=folder, target=site))
        for site in (None, target)
    )
    new = [row for row in after["providers"] if row["package"].startswith("graftwork-plugin-")]
    usable = {row["name"]: row["kind"] for row in new if row["usable"]}
    assert usable == {name: kind_of(template) for template, name in NAMES.items()}
    assert not after["failed"]
    for role, default in before["defaults"].items():
        assert after["defaults"][role]["name"] == default["name"] or not default["preferences"]


@pytest.mark.parametrize("kind", NAMES)
def test_its_tests_pass(folder, target, kind):
    assert " passed" in run_its_tests(folder / NAMES[kind], target)


def test_the_code_is_tidy_and_strictly_typed(folder, target):
    projects, style = list(NAMES.values()), ["--config", ROOT / "pyproject.toml", "--no-cache"]
    python("-m", "ruff", "check", *style, "--ignore=E501", *projects, cwd=folder)
    modules = [str(module) for name in projects for module in (folder / name).glob("graftwork_*")]
    python("-m", "mypy", "--strict", *modules, cwd=folder)


def test_the_flags_that_each_readme_suggests_exist(folder, target):
    known = python("-m", "graftwork", "serve", "--help", cwd=folder, target=target)
    for name in NAMES.values():
        [line] = re.findall(r"(?m)^graftwork .*", (folder / name / "README.md").read_text())
        for flag in filter(lambda word: word.startswith("--"), shlex.split(line, comments=True)):
            assert re.search(rf"{flag}\b(?!-)", known), line


def test_a_server_made_of_them_is_right(serve, tmp_path):
    model = write_checkpoint(tmp_path / "model")
    np.savez(Path(model, "weights.npz"), **load_file(Path(model, "model.safetensors")))
    kinds = "platform attention kernels sampler proposer policy cache loader model lora tokenizer"
    kinds += " detokenizer grammar tool_parser reasoning_parser middleware routes draft_policy"
    flags = "--observers my-observer --my-observer-slow-seconds 0 --enable-my-tier-tier"
    flags += " --hicache-storage-backend my-storage --enable-lora --max-lora-rank 4"
    flags += " --lora-target-modules all --my-routes-answer-tokens 2"
    with serve(model, kinds.split(), *flags.split()) as server:
        assert assert_answers_as_transformers_does(server.ready(), model)["cached_tokens"]
        request = {"text": "Hi", "logit_processors": ["my-logit-processor"]}
        digits = server.call("/generate", **request, sampling_params={"regex": "[0-9]{3}"})
        assert re.fullmatch("[0-9]{3}", digits["text"])
        assert server.call("/my-routes/ask", question="Why?")["tokens"] <= 2
        assert "for its first token" in server.log
        assert "has no effect" not in server.log
    assert (tmp_path / "my-storage.sqlite").exists()


def test_an_encoder_made_of_them_is_pooled_profiled_and_updated(serve, tiny_llama, tmp_path):
    flags = "--is-embedding", "--admin-api-key=key", "--chunked-prefill-size=16"
    flags += ("--my-profiler-functions=1000",)
    with serve(tiny_llama, ["pooler", "profiler"], *flags) as server:
        server.ready().http.headers["Authorization"] = "Bearer key"
        server.post("/start_profile", output_dir=str(tmp_path / "traces")).raise_for_status()
        vector = torch.tensor(server.call("/encode", input_ids=PROMPT)["embedding"])
        server.post("/stop_profile").raise_for_status()
        [hidden] = Reference(tiny_llama).model.model(torch.tensor([PROMPT])).last_hidden_state
        torch.testing.assert_close(vector, normalize(hidden[1:].mean(0), dim=0), atol=0.02, rtol=0)
        assert "fold" in next((tmp_path / "traces").iterdir()).read_text()

        with socket.create_server(("127.0.0.1", 0)) as trainer:
            host, port = trainer.getsockname()
            where = {"master_address": host, "master_port": port, "rank_offset": 1, "world_size": 2}
            server.call("/init_weights_update_group", **where, backend=NAMES["trainer_group"])
            with trainer.accept()[0] as member:
                member.sendall(-load_file(Path(tiny_llama, "model.safetensors"))[NORM])
                bucket = {"names": [NORM], "dtypes": ["float32"], "shapes": [[len(vector)]]}
                server.call("/update_weights_from_distributed", **bucket)
        assert server.call("/encode", input_ids=PROMPT)["embedding"] == (-vector).tolist()


def test_a_translated_launch_line_serves(target, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", search_path(target))
    line = [NAMES["compat"], tiny_llama, "--port=0", "--max-model-len=64", "--max-num-seqs=2"]
    with Server(tmp_path, None, *line) as server:
        info = server.ready().http.get("/server_info").json()
        assert (info["context_length"], info["max_running_requests"]) == (64, 2)


def test_ranks_made_of_them_are_right(serve, variant):
    model = variant("mixtral")
    with serve(model, ["launcher", "exchange"], "--tp-size=2", "--ep-size=2") as server:
        assert_answers_as_transformers_does(server.ready(), model)


def test_quantized_replicas_made_of_them_are_nearly_right(serve, tiny_llama):
    with serve(tiny_llama, ["balancer", "quantization"], "--dp-size=2") as server:
        assert_answers_as_transformers_does(server.ready(), tiny_llama, tolerance=0.2)
