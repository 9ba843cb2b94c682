"""Programs that people point at SGLang, unchanged, against our server."""

import json
import shutil
import subprocess
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import httpx
import pytest

from tests.support.engines import wait_until
from tests.support.outside_tools import run_tool, tool, tool_environment
from tests.support.processes import free_port
from tests.support.servers import Caller, Server

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]

GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}


@pytest.fixture(scope="module")
def pair(tmp_path_factory, tiny_llama):
    with ExitStack() as stack:
        servers = [
            stack.enter_context(
                Server(tmp_path_factory.mktemp("server"), tiny_llama, "--max-total-tokens=8192")
            )
            for _ in range(2)
        ]
        yield [server.ready() for server in servers]
        for server in servers:
            assert "Traceback" not in server.log


@pytest.mark.parametrize("backend", ["sglang", "sglang-oai", "sglang-oai-chat"])
def test_sglang_s_bench_serving(pair, tmp_path, backend):
    programs = tool("bench_serving")
    # A copy, since its package imports torch and its folder would hide the standard library.
    script = shutil.copy(next(programs.parent.rglob("sglang/bench_serving.py")), tmp_path)
    flags = f"--backend {backend} --base-url {pair[0].url} --dataset-name random-ids"
    flags += " --num-prompts 12 --random-input-len 32 --random-output-len 16 --flush-cache"
    flags += " --random-range-ratio 1 --max-concurrency 4 --output-details --output-file out.jsonl"
    run_tool(programs / "python", script, *flags.split(), cwd=tmp_path)
    report = json.loads((tmp_path / "out.jsonl").read_text())
    assert (report["completed"], report["total_output_tokens"]) == (12, 12 * 16)
    assert not any(report["errors"])
    assert report["median_ttft_ms"] > 0


@pytest.fixture
def router(pair, tmp_path):
    port, metrics_port = free_port(), free_port()
    flags = f"--host 127.0.0.1 --port {port} --policy round_robin --log-level warn"
    flags += f" --prometheus-host 127.0.0.1 --prometheus-port {metrics_port} --worker-urls"
    command = [tool("router") / "python", "-m", "sglang_router.launch_router", *flags.split()]
    command += [server.url for server in pair]

    def has_both_workers():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            workers = caller.http.get("/workers").json()["workers"]
            return sum(worker["is_healthy"] for worker in workers) == 2

    with (
        subprocess.Popen(command, cwd=tmp_path, env=tool_environment()) as process,
        closing(Caller().open(port)) as caller,
    ):
        try:
            wait_until(has_both_workers, 120)
            caller.http.headers["Content-Type"] = "application/json"
            yield caller
        finally:
            process.kill()


def test_sglang_router_spreads_requests_over_two_servers(pair, router, tiny_llama):
    chat = {"model": tiny_llama, "messages": [{"role": "user", "content": "Hi"}], **GREEDY}
    completion = {"model": tiny_llama, "prompt": "Grafts take", **GREEDY}
    native = {"text": "Grafts take", "sampling_params": {"temperature": 0, "max_new_tokens": 6}}
    said = pair[0].call("/v1/chat/completions", **chat)["choices"][0]["message"]["content"]
    continued = pair[0].call("/v1/completions", **completion)["choices"][0]["text"]
    ids = pair[0].call("/generate", **native)["output_ids"]

    steps = [server.state()["num_steps"] for server in pair]
    for _ in range(2):
        answer = router.call("/v1/chat/completions", **chat)
        assert answer["choices"][0]["message"]["content"] == said
        events = router.call("/v1/chat/completions", **chat, stream=True)
        assert "".join(e["choices"][0]["delta"].get("content", "") for e in events) == said
        assert router.call("/v1/completions", **completion)["choices"][0]["text"] == continued
        assert router.call("/generate", **native)["output_ids"] == ids
        assert router.call("/generate", **native, stream=True)[-1]["output_ids"] == ids
    for server, before in zip(pair, steps, strict=True):
        assert server.state()["num_steps"] >= before + 5

    assert router.post("/v1/completions", **completion | {"prompt": "a" * 600}).status_code == 400
    assert [model.id for model in router.openai.models.list()] == [tiny_llama]
    loads = router.http.get("/get_loads").json()["workers"]
    assert [worker["load"] for worker in loads] == [0, 0]
    assert router.http.get("/get_model_info").json()["model_path"] == tiny_llama
    assert router.post("/flush_cache").status_code == 200
    assert [server.state()["num_cached_pages"] for server in pair] == [0, 0]


def evaluate(folder, backend, arguments):
    """lm-eval's scores, and what the model gave for each question, by task."""
    shutil.copytree(Path(__file__).parent / "task", folder)
    flags = f"--model {backend} --tasks graftwork_choice,graftwork_continue --include_path ."
    flags += " --batch_size 4 --device cpu --log_samples --output_path out --model_args"
    run_tool(tool("lm_eval") / "python", "-m", "lm_eval", *flags.split(), arguments, cwd=folder)

    def answers(task):
        lines = next(folder.rglob(f"samples_graftwork_{task}_*.jsonl")).read_text().splitlines()
        return [answer for line in lines for answer in json.loads(line)["filtered_resps"]]

    scores = json.loads(next(folder.rglob("results_*.json")).read_text())["results"]
    return scores, answers("choice"), answers("continue")


def test_lm_eval_scores_the_server_as_it_does_transformers(tmp_path, smollm):
    with Server(tmp_path, smollm, "--dtype=float32", "--max-total-tokens=4096") as server:
        url = f"{server.ready().url}/v1/completions"
        ours = evaluate(tmp_path / "ours", "local-completions", f"model={smollm},base_url={url}")
    scores, choices, texts = evaluate(tmp_path / "hf", "hf", f"pretrained={smollm},dtype=float32")
    assert scores["graftwork_choice"]["acc,none"] > 0.5
    assert (ours[0], ours[2]) == (scores, texts)
    assert len(choices) == 36
    for (logprob, is_greedy), expected in zip(ours[1], choices, strict=True):
        assert float(logprob) == pytest.approx(float(expected[0]), abs=1e-3)
        assert is_greedy == expected[1]
