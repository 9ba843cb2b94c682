"""Files and flags that people write, and those that we write and read back."""

import json

import pytest

from graftwork.api import ConfigurationError, RequestError
from graftwork.cli.dispatch import _parser_for, _read_plugin_flags
from graftwork.registry import Setup
from graftwork_cache_hierarchical import _format as pages
from graftwork_commands_batch.inputs import Request, read_input
from graftwork_commands_batch.results import Results
from graftwork_commands_bench.options import BenchOptions
from graftwork_commands_bench.workload import dataset_prompts
from graftwork_lora_torch.config import parse_config
from tests.fuzz.mutations import FRAGMENTS, spoil, spoil_json, trying

CONFIG = b"""\
version: 1
model-path: &name org/model
served_model_name: *name
tp: 2
mem-fraction-static: 0.5
trust-remote-code: yes
disable-plugins: [a, b]
cuda-graph-bs:
  - 1
lora-paths: [{lora_name: a, lora_path: b}]
json-model-override-args: {rope_theta: 1.0e+2, at: 2001-01-01, <<: {a: !!int 1}}
preferred-sampling-params: '{"top_k": 1}'
enable-torch-compile: on
dcp-size: 1
"""
YAML_PARTS = [*FRAGMENTS, "!!bool ", "!!float ", "!!binary ", "!!set ", "!!timestamp ", "? ", "- "]
LINE = """--model m --tp=2 --mem-frac 0.5 --no-enable-mixed-chunk --cuda-graph-bs 1 2 --api-key k
    --json-model-override-args {"a":1} --numa-node 0 1 --dcp-size 1 --log-level WARN --dtype half"""
BODY = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "maxTokens": 1}
REQUEST = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": BODY}
ROWS = [
    {"prompt": "Hi", "max_tokens": 2},
    {"prompt": [1, 2]},
    {"conversations": [{"from": "human", "value": "Hi"}]},
]
ADAPTER = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "use_rslora": True, "bias": "none"}
ADAPTER |= {"rank_pattern": {"q_proj": 2}, "target_modules": ["q_proj"], "layers_to_transform": [1]}


@pytest.fixture(scope="module")
def parser():
    setup = Setup({})
    return _parser_for(setup, setup.lookup("command", "serve"))


@pytest.fixture
def file(tmp_path):
    return tmp_path / "file"


def test_config_files(rng, parser, file):
    for _ in range(100):
        file.write_bytes(text := spoil(rng, CONFIG, YAML_PARTS))
        with trying(text):
            _read_plugin_flags(["--config", str(file)])
            problems = parser.read(["--config", str(file)]).problems
            assert all(str(file) in problem for problem in problems)


def test_command_lines(rng, parser):
    for _ in range(100):
        words = spoil(rng, LINE, [*FRAGMENTS, " --", " -- ", "no-"]).split()
        if not any(word.startswith(("-h", "--help")) for word in words):
            with trying(words):
                reading = parser.read(words)
                assert reading.values or reading.problems or not words


def test_a_bad_line_of_a_batch_spoils_no_other(rng, file, tmp_path):
    first, last = (json.dumps(REQUEST | {"custom_id": name}).encode() for name in ("first", "last"))
    for _ in range(200):
        line = spoil_json(rng, REQUEST)
        file.write_bytes(b"\n".join([first, line, last]))
        with trying(line):
            head, *between, tail = read_input(str(file)).items
            assert (head.custom_id, tail.custom_id, type(tail)) == ("first", "last", Request)
            for item in between:
                assert json.loads(item.body) is not None if type(item) is Request else item.message


def test_whole_batch_files(rng, file):
    for _ in range(100):
        encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
        file.write_bytes(data := spoil(rng, f"{json.dumps(REQUEST)}\r\n".encode(encoding) * 2))
        with trying(data, ConfigurationError):
            assert read_input(str(file)).items


def test_results_are_resumed_or_left_alone(rng, file, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)
    with Results(str(file), "digest", "model") as results:
        for line in (1, 2):
            results.add_response(Request(line, line, "/generate", b""), 200, b'{"text":"a"}')
    sound = file.read_bytes()
    for _ in range(200):
        file.write_bytes(data := spoil(rng, sound))
        with trying(data):
            try:
                with Results(str(file), "digest", "model"):
                    assert file.read_bytes()[-1:] in (b"", b"\n")
            except ConfigurationError:
                assert file.read_bytes() == data


def test_datasets(rng, file):
    for _ in range(200):
        row = rng.choice(ROWS)
        file.write_bytes(data := spoil_json(rng, rng.choice([row, [row, row]])))
        with trying(data, ConfigurationError):
            for prompt in dataset_prompts(str(file), BenchOptions()):
                content = prompt.content
                assert content.encode() if type(content) is str else {*map(type, content)} == {int}


def test_adapter_configs(rng):
    for _ in range(200):
        with trying(data := spoil_json(rng, ADAPTER), RequestError):
            config, _ = parse_config(data)
            assert min(config.r, *(config.rank_pattern or {"": 1}).values()) >= 1


def test_no_changed_page_is_taken_for_sound(rng):
    identity, name, row = rng.randbytes(32), rng.randbytes(32), rng.randbytes(64)
    sound = pages.pack(identity, name, [memoryview(row)])
    assert pages.unpack(identity, name, len(row), sound) == row
    for _ in range(500):
        if (data := spoil(rng, sound)) != sound:
            with pytest.raises(pages.BadPage):
                pages.unpack(identity, name, len(row), data)
