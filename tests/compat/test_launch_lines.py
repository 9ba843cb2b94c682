"""No option of SGLang's is dropped in silence. What each one does is tested with its feature."""

import json
import logging
import shlex
import shutil
from string import Template

import pytest
import torch
from safetensors.torch import load_file, save_file

from graftwork import Engine
from graftwork.api import Command, Provider, hookimpl
from graftwork.cli import main
from graftwork.cli.dispatch import _parser_for
from graftwork.registry import Setup
from tests.compat.launch_lines import CHECKED_DRY, ELSEWHERE, HONOURED, REFUSED, WARNED_OF, expand
from tests.support.engines import GREEDY, PROMPT
from tests.support.tokenizers import write_sentencepiece
from tools.members import ROOT

RESOLVED = {"intel_amx": "native", "pytorch": "torch", "half": "float16", "float": "float32"}
RESOLVED |= {"qwen25": "qwen", "glm": "glm45"}
REASONS = {line: reason for block, reason in REFUSED.items() for line in expand(block)}


class Start(Command):
    """Serves one request, and prints the options that it was given beside those in force."""

    def run(self):
        given = dict(self.context.engine_options)
        with Engine(**given) as engine:
            if engine.model_info.is_embedding:
                assert engine.encode("a")["embedding"]
            else:
                assert engine.generate(None, GREEDY, PROMPT)["output_ids"]
            print(json.dumps([given, engine.get_server_info()]))
        return 0


@hookimpl
def graftwork_commands():
    yield Provider("start", Start)


def write_adapter(folder, model):
    """Without PEFT, whose import takes seconds."""
    module = "model.layers.0.self_attn.q_proj"
    outputs, inputs = load_file(f"{model}/model.safetensors")[f"{module}.weight"].shape
    halves = {"A": torch.ones(1, inputs), "B": torch.ones(outputs, 1)}
    tensors = {f"{module}.lora_{name}.weight": half for name, half in halves.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text('{"r": 1}')
    return folder


@pytest.fixture(scope="module")
def places(tiny_llama, variant, tmp_path_factory):
    folder = tmp_path_factory.mktemp("places")
    pickled = shutil.copytree(tiny_llama, folder / "pickled")
    torch.save(load_file(pickled / "model.safetensors"), pickled / "pytorch_model.bin")
    (folder / "flags.yaml").write_text("page-size: 4")
    values = {
        "MODEL": tiny_llama,
        "EXPERTS": variant("mixtral"),
        "PICKLED": pickled,
        "WORDS": write_sentencepiece(tmp_path_factory.mktemp("words")),
        "ADAPTER": write_adapter(tmp_path_factory.mktemp("adapter"), tiny_llama),
        "TMP": folder,
        "CONFIG": folder / "flags.yaml",
        "PREFETCHING": '{"prefetch_threshold": 64}',
        "OVERRIDES": '{"rms_norm_eps": 0.1}',
        "PREFERRED": '{"top_k": 3}',
    }
    pinned = {"lora_name": "name", "lora_path": str(values["ADAPTER"]), "pinned": True}
    values["PINNED"] = json.dumps(pinned)
    quoted = {name: shlex.quote(str(value)) for name, value in values.items()}
    return quoted | {"STORAGE": "--enable-hicache --hicache-storage-backend file"}


@pytest.fixture(scope="module")
def parser():
    setup = Setup({})
    return _parser_for(setup, setup.lookup("command", "serve"))


@pytest.fixture
def run(places, capsys, caplog, monkeypatch, tmp_path):
    """A line's status, its output or else its error, and its warnings."""
    monkeypatch.setenv("SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")

    def run(line, command=f"start --in-process --plugins {__name__}"):
        line = f"{command} --model $MODEL --device cpu --max-total-tokens 1024 {line}"
        status = main(shlex.split(Template(line).substitute(places)))
        out, err = capsys.readouterr()
        warnings = [each.message for each in caplog.records if each.levelno >= logging.WARNING]
        return status, err if status else out, warnings

    return run


def subject(parser, places, line):
    """The name of the option that a line's first flag sets."""
    first = "--" + line.removeprefix("--").partition(" --")[0].partition(" $STORAGE")[0]
    reading = parser.read(shlex.split(Template(first).substitute(places)))
    return next(iter(reading.values), first.split()[0])


def test_serve_reads_every_line(parser, places):
    lines = [*expand(HONOURED), *expand(WARNED_OF), *expand(CHECKED_DRY), *expand(ELSEWHERE)]
    readings = [parser.read(shlex.split(Template(line).substitute(places))) for line in lines]
    assert [reading.problems for reading in readings if reading.problems] == []
    assert all(reading.values or reading.warnings for reading in readings)


@pytest.mark.full
@pytest.mark.parametrize("line", list(expand(HONOURED)))
def test_an_honoured_option_is_in_force(run, parser, places, line):
    status, out, warnings = run(line)
    assert (status, warnings) == (0, []), out
    given, in_force = json.loads(out.splitlines()[-1])
    value = given[name := subject(parser, places, line)]
    assert value == "auto" or in_force[name] in (value, RESOLVED.get(str(value), value))


@pytest.mark.full
@pytest.mark.parametrize("line", list(expand(WARNED_OF)))
def test_an_option_without_effect_gets_one_warning(run, parser, places, line):
    status, out, warnings = run(line)
    assert status == 0, out
    assert [subject(parser, places, line) in warning for warning in warnings] == [True]


@pytest.mark.full
@pytest.mark.parametrize("line", REASONS)
def test_a_refused_option_gets_a_reason(run, line):
    status, error, _ = run(line)
    assert status == 2
    assert REASONS[line] in error


@pytest.mark.full
@pytest.mark.parametrize("line", list(expand(CHECKED_DRY)))
def test_an_option_for_a_larger_setup_passes_a_dry_run(run, line):
    status, out, _ = run(line, "serve --port 0 --dry-run")
    assert status == 0, out


@pytest.mark.full
@pytest.mark.parametrize("line", list(expand(ELSEWHERE)))
def test_a_provider_for_another_machine_is_known(run, line):
    status, out, _ = run(line, "serve --port 0 --dry-run")
    assert status == 0 or "can't be used: " in out or "needs the package" in out


@pytest.mark.parametrize("variable", ["SGLANG_DETOKENIZER_MAX_STATES", "SGLANG_LOG_FORWARD_ITERS"])
def test_a_variable_without_effect_gets_one_warning(parser, monkeypatch, variable):
    monkeypatch.setenv(variable, "1")
    assert [warning.split()[0] for warning in parser.read([]).warnings] == [variable]
