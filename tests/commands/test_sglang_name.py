"""The `sglang` import name. `tests/packaging` installs it beside a real SGLang."""

import json
import runpy
import subprocess
import sys

import pytest

import graftwork
from graftwork_compat_sglang import bench_flags
from tests.support.engines import GREEDY, PROMPT, small_engine

RANDOM = "--dataset-name random --num-prompts 4 --random-input 9 --random-output-len 3"


@pytest.fixture
def run_module(capsys, monkeypatch):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            runpy.run_module(name, run_name="__main__")
        return ended.value.code, "".join(capsys.readouterr())

    return run


def test_the_names_are_graftwork_s_own():
    import sglang
    from sglang.srt.entrypoints.engine import Engine
    from sglang.srt.sampling.custom_logit_processor import CustomLogitProcessor
    from sglang.srt.server_args import ServerArgs

    assert sglang.Engine is Engine is graftwork.Engine
    assert sglang.ServerArgs is ServerArgs is graftwork.ServerArgs
    assert CustomLogitProcessor is graftwork.CustomLogitProcessor
    with pytest.raises(AttributeError, match="Graftwork's stand-in"):
        sglang.gen  # noqa: B018


def test_a_processor_pickled_by_sglang_s_client_runs(tiny_llama):
    # A class that can be imported is pickled as its module and its name.
    pickled = b"csglang.srt.sampling.custom_logit_processor\nDisallowedTokensLogitsProcessor\n."
    allowed_only_7 = {"token_ids": [token for token in range(272) if token != 7]}
    with small_engine(tiny_llama, enable_custom_logit_processor=True) as engine:
        result = engine.generate(
            input_ids=PROMPT,
            sampling_params=GREEDY | {"custom_params": allowed_only_7},
            custom_logit_processor=json.dumps({"callable": pickled.hex()}),
        )
    assert set(result["output_ids"]) == {7}


def test_launch_server_is_serve_even_beside_a_folder_named_sglang(tmp_path):
    (tmp_path / "sglang").mkdir()
    command = [sys.executable, "-m", "sglang.launch_server", "--model-path=m", "--port=99999"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 2
    assert "99999" in result.stderr


@pytest.mark.parametrize("backend", ["sglang", "sglang-oai-chat"])
def test_bench_serving_takes_sglang_s_flags(run_module, served, tmp_path, backend):
    flags = f"{RANDOM} --random-range-ratio 1 --backend {backend} --port {served.port}"
    flags += " --request-rate inf --max-concurrency 2 --disable-tqdm --flush-cache --output-file"
    status, said = run_module("sglang.bench_serving", *flags.split(), tmp_path / "out")
    assert status == 0, said
    report = json.loads((tmp_path / "out").read_text())
    assert (report["total_output_tokens"], report["max_concurrent_requests"]) == (12, 2)


def test_bench_offline_throughput_takes_its_flags_and_the_engine_s(
    run_module, model_flags, tmp_path
):
    flags = "--dataset-name generated-shared-prefix --gsp-num-groups 2 --gsp-prompts-per-group 3"
    flags += " --gsp-system-prompt-len 20 --gsp-question-len 5 --gsp-output-len 2 --skip-warmup"
    flags += f" --result-filename {tmp_path / 'out'}"
    status, said = run_module("sglang.bench_offline_throughput", *flags.split(), *model_flags)
    assert status == 0, said
    report = json.loads((tmp_path / "out").read_text())
    assert (report["total_input_tokens"], report["total_output_tokens"]) == (150, 12)


def test_sharegpt_is_read_from_a_file():
    flags = bench_flags.serving(["--dataset-path=a.json", "--sharegpt-output-len=7"])
    assert {"--dataset=a.json", "--output-len=7", "--url=http://127.0.0.1:30000"} <= set(flags)


@pytest.mark.parametrize(
    ("flags", "message"), [("", "--dataset-path"), (f"{RANDOM} --pd-separated", "--pd-separated")]
)
def test_what_has_no_counterpart_is_refused(run_module, served, flags, message):
    status, said = run_module("sglang.bench_serving", "--port", served.port, *flags.split())
    assert status == 2
    assert message in said
