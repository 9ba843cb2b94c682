"""SGLang's launch lines, config files and environment."""

import json
import shutil

import pytest

from graftwork import ServerArgs
from graftwork.api import ConfigurationError
from graftwork.cli import main
from graftwork.registry import Setup, sglang
from tests.support.site import empty_site

ACME = """
import json
from graftwork.api import Command

@dataclass(frozen=True)
class ShowOptions:
    api_key: str | None = option(None, "A key.")

@dataclass(frozen=True)
class RankOptions:
    moe_dp_size: int = option(1, "Stages.")
    sizes: tuple[int, ...] = option((), "Sizes.")

class Show(Command):
    def run(self):
        key = {"api_key": key} if (key := self.context.options.api_key) else {}
        print(json.dumps(dict(self.context.engine_options) | key))
        return 0

@hookimpl
def graftwork_commands():
    yield Provider("show", Show, options=ShowOptions)

@hookimpl
def graftwork_scheduling_policies():
    yield Provider("ranked", dict, options=RankOptions)
"""

CONFIG = """\
model-path: org/model
revision: 007
mem-fraction-static: 0.5
trust-remote-code: true
sizes: [1, 2]
json-model-override-args: {rope_theta: 100}
dcp-size: 1
"""
CONFIGURED = {
    "model_path": "org/model",
    "revision": "007",
    "mem_fraction_static": 0.5,
    "trust_remote_code": True,
    "sizes": [1, 2],
    "json_model_override_args": {"rope_theta": 100},
}


@pytest.fixture
def show(tmp_path, monkeypatch, capsys):
    """The options that a line gives, or the lines of its error."""

    def show(line="", config=None):
        words = ["show", *line.split()]
        if config is not None:
            path = tmp_path / "my config.yaml"
            path.write_bytes(config if isinstance(config, bytes) else config.encode())
            words += ["--config", str(path)]
        status = main(words)
        out, err = capsys.readouterr()
        if status:
            return err.splitlines()
        return {k: v for k, v in json.loads(out).items() if (k, v) != ("log_level", "info")}

    for site in empty_site(tmp_path, monkeypatch):
        site.install("acme", ACME)
        yield show


@pytest.mark.parametrize(
    ("line", "options"),
    [
        (
            "--tp 1 --dp 1 --ep 1 --dcp-size=1 --mem-frac 0.8",
            {"tp_size": 1, "dp_size": 1, "ep_size": 1, "mem_fraction_static": 0.8},
        ),
        ("--decode-context-parallel-size 1 --use-ray false --decoupled-spec-role null", {}),
        ("--dcp-size 1.0 --no-lora-strict-loading", {}),
        ("--speculative-algo EAGLE3", {"speculative_algorithm": "EAGLE3"}),
        (
            "--context-len 99 --chunked-prefill -1",
            {"context_length": 99, "chunked_prefill_size": -1},
        ),
        ("--stream-output", {"incremental_streaming_output": True}),
        ("--no-enable-mixed-chunk", {"enable_mixed_chunk": False}),
        ("--log-level WARN", {"log_level": "warning"}),
        ("--moe-dp-s 2", {"moe_dp_size": 2}),
        ("--moe-data-parallel-size 2", {"moe_dp_size": 2}),
    ],
)
def test_launch_lines(show, line, options):
    assert show(line) == options


def test_a_flag_for_internals_gets_one_warning(show, caplog):
    line = "--enable-torch-compile --numa-node 0 1 --page-size 4 --enable-torch-compile"
    assert show(f"{line} --log-level error") == {"page_size": 4, "log_level": "error"}
    assert [message.split(":")[0] for message in caplog.messages] == [
        "--enable-torch-compile has no effect",
        "--numa-node has no effect",
    ]


def test_all_mistakes_are_reported_together(show):
    lines = show("--dcp-size 2 --use-ray --page-sise 1 --dtype int8 --revision --api-kye sesame")
    causes = [
        "--dcp-size is not",
        "--use-ray is not",
        "--page-size?",
        "dtype",
        "--revision needs",
    ]
    assert all(any(cause in line for line in lines) for cause in causes)
    assert len(lines) == 6
    assert "sesame" not in "".join(lines)


def test_every_honoured_flag_is_declared():
    declared = Setup({}).values()
    honoured = {flag for flag in sglang.FLAGS.values() if flag.treatment == "honoured"}
    missing = [
        flag.name for flag in honoured if Setup({flag.name: None}).given != {flag.name: None}
    ]
    assert missing == []
    assert not {flag.name for flag in sglang.FLAGS.values() if flag not in honoured} & set(declared)


def test_engine_keywords_follow_the_same_table(show, caplog):
    setup = Setup(
        {"moe_dense_tp_size": 1, "torchao_config": None, "port": 1, "moe_data_parallel_size": 2}
    )
    assert setup.given == {"moe_dp_size": 2}
    setup.warn_about_unused_options({("policy", "ranked")})
    assert caplog.messages == ["port has no effect: only `graftwork serve` reads it."]
    with pytest.raises(
        ConfigurationError, match=r"(?s)moe_dense_tp_size is not supported.*uno_lora_path is"
    ):
        ServerArgs(moe_dense_tp_size=2, uno_lora_path="a")
    with pytest.raises(ConfigurationError, match="only one"):
        ServerArgs(moe_dp_size=2, moe_data_parallel_size=3)


@pytest.mark.parametrize(
    "text",
    [
        CONFIG,
        CONFIG.encode("utf-8-sig"),
        CONFIG.encode("utf-16"),
        CONFIG.replace("\n", "\r\n"),
        CONFIG.replace("\n", "  # why\n\n"),
        CONFIG.replace("-", "_"),
        CONFIG.replace("true", "Yes").replace("0.5", '"0.5"').replace("[1, 2]", "\n- 1\n- 2"),
        CONFIG.replace("model-path", "--model")
        .replace("dcp-size", "dcp-s")
        .replace("[1, 2]", "1 2"),
        f"---\nversion: 1\npage-size:\n{CONFIG}mem_fraction_static: 0.5",
    ],
)
def test_config_files_as_people_save_them(show, text):
    assert show(config=text) == CONFIGURED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dtype: half\npage-sise: 4", "line 2: There is no flag page-sise. Did you mean"),
        ("\r\n\r\npage_size: 1,024", "line 3: page_size can't be '1,024'"),
        ("page-size: 4\npage_size: 8", "line 2: page_size has another value at"),
        ("dcp-size: 2", "line 1: dcp-size is not supported"),
        ("use-ray: yes", "line 1: use-ray is not supported"),
        ("dtype: half\n\tpage-size: 4", "line 2: this is not YAML"),
        ("api-key: 'sesame\n", "line 1 to 2: this is not YAML"),
        ("api-key: [sesame]", "line 1: api_key can't be that"),
        ("page-size=4", "line 1: write each option as"),
        ("version: 2", "line 1: version 2 is unknown"),
        ("config: other.yaml", "line 1: One config file"),
        ("a: {b: !!python/name:os.getcwd ''}", "line 1: this is not YAML"),
        ("revision: é".encode("latin-1"), "not text in UTF-8"),
    ],
)
def test_a_bad_config_file_names_the_line_and_the_cause(show, text, message):
    (line,) = show(config=text)
    assert message in line
    assert "my config.yaml" in line
    assert "sesame" not in line


@pytest.mark.parametrize("key", ["-sesame", "--sesame"])
def test_a_key_that_looks_like_a_flag_is_not_quoted(show, key):
    assert show(f"--api-key {key} --page-size 4") == [
        "graftwork: --api-key needs a value. If it starts with a hyphen, write --api-key=VALUE."
    ]
    assert show(f"--api-key={key}") == {"api_key": key}


def test_an_empty_or_absent_config_file(show, tmp_path):
    assert show(config="# nothing\n") == {}
    assert "No such file" in show(f"--config {tmp_path}/absent.yaml")[0]


def test_the_line_wins_over_the_file_and_the_file_over_the_environment(show, monkeypatch):
    monkeypatch.setenv("SGLANG_LOGGING_LEVEL", "DEBUG")
    monkeypatch.setenv("GRAFTWORK_API_KEY", "sesame")
    assert show() == {"log_level": "debug", "api_key": "sesame"}
    config = "sizes: [1, 2]\nlog-level: error\ndcp-size: 4\napi-key: 12"
    options = show("--sizes 3 --dcp-size 1", config)
    assert options == {"sizes": [3], "log_level": "error", "api_key": "12"}


def test_a_config_file_can_bring_a_plugin_and_its_options(tmp_path, monkeypatch, capsys):
    (tmp_path / "c.yaml").write_text("sizes: 5\nplugins: [acme]")
    for site in empty_site(tmp_path, monkeypatch):
        site.install("acme", ACME)
        site.packages.clear()
        assert main(["show", "--config", str(tmp_path / "c.yaml")]) == 0
    assert json.loads(capsys.readouterr().out)["sizes"] == [5]


def test_a_dry_run_reports_everything_and_reads_no_weights(tiny_llama, tmp_path, capsys):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    (model / "model.safetensors").write_bytes(b"unreadable")
    line = ["serve", "--model", str(model), "--device", "cpu", "--port", "0", "--dry-run"]
    assert main(line) == 0
    assert "No problems" in capsys.readouterr().out

    mistakes = (
        "--use-ray --page-size x --schedule-policy nope --context-length 99999999 --routes huh"
    )
    assert main([*line, *mistakes.split(), "--chat-template", str(tmp_path / "absent.jinja")]) == 2
    lines = capsys.readouterr().err.splitlines()
    causes = ["--use-ray", "page_size", "'nope'", "context_length", "'huh'", "absent.jinja"]
    assert [sum(cause in line for line in lines) for cause in causes] == [1] * 6


def test_a_dry_run_agrees_with_a_start(tiny_llama, tmp_path, capsys):
    line = ["serve", "--model", tiny_llama, "--device", "cpu", "--port", "0"]
    sound = f"--grammar-backend none --cache-dir {tmp_path}/new/kernels --dry-run"
    assert main([*line, *sound.split()]) == 0
    assert not (tmp_path / "new").exists()

    conflicts = ["--chunked-prefill-size=0", "--schedule-low-priority-values-first"]
    conflicts += [
        "--prefill-only-one-req",
        "--prefill-max-requests=3",
        "--enable-weights-cpu-backup",
    ]
    causes = ["can't be 0", "needs enable_priority", "disagree", "needs enable_memory_saver"]
    assert main([*line, *conflicts]) == 2
    message = capsys.readouterr().err
    assert all(cause in message for cause in causes)

    (tmp_path / "file").touch()
    others = f"""--bucket-time-to-first-token 2 1 --cache-dir {tmp_path}/file/kernels
        --skip-tokenizer-init --reasoning-parser qwen3 --dry-run"""
    causes += ["rising order", "cache_dir", "needs a tokenizer"]
    assert main([*line, *conflicts, *others.split()]) == 2
    lines = capsys.readouterr().err.splitlines()
    assert [sum(cause in line for line in lines) for cause in causes] == [1] * 7
