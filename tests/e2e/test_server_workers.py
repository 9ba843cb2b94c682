"""Several HTTP workers on one step loop, with metrics and request logs on."""

import contextlib
import http.client
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from graftwork import CustomLogitProcessor, Engine
from graftwork.api import ConfigurationError, EngineError
from graftwork.cli import main
from tests.support import engines
from tests.support.engines import wait_until
from tests.support.pacing import SLOW
from tests.support.processes import have_ended
from tests.support.servers import READY, Server, read_events
from tests.support.telemetry import Scrape

SHORT = {"input_ids": [1, 2, 3], "sampling_params": {"max_new_tokens": 5, "ignore_eos": True}}
LONG = {"input_ids": [1], "sampling_params": {"max_new_tokens": 4000, "ignore_eos": True}} | SLOW
ENDLESS = LONG | {"sampling_params": LONG["sampling_params"] | {"n": 64}}


class Line:
    """A connection that a chosen process has accepted, as the others were stopped meanwhile."""

    def __init__(self, server, process):
        others = [other for other in http_processes(server) if other != process]
        self.connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
        try:
            for other in others:
                other.suspend()
            wait_until(lambda: all(other.status() == psutil.STATUS_STOPPED for other in others))
            self.get("/health")
        finally:
            for other in others:
                other.resume()

    def send(self, path, headers=None, **body):
        headers = {"authorization": "Bearer admin", **(headers or {})}
        self.connection.request("POST", path, json.dumps(body), headers)

    def read(self, status=200):
        response = self.connection.getresponse()
        text = response.read().decode()
        assert response.status == status, text
        return json.loads(text) if "json" in response.getheader("content-type", "") else text

    def call(self, path, headers=None, **body):
        self.send(path, headers, **body)
        return self.read()

    def get(self, path):
        self.connection.request("GET", path)
        return self.read()

    def close(self):
        self.connection.close()


def http_processes(server):
    forks = [child for child in server.children() if "graftwork.worker" not in child.cmdline()]
    return [psutil.Process(server.process.pid), *forks]


@contextlib.contextmanager
def lines_to(server):
    with contextlib.ExitStack() as stack:
        processes = http_processes(server)
        yield [stack.enter_context(contextlib.closing(Line(server, p))) for p in processes]


@pytest.fixture(scope="module")
def server(tmp_path_factory, served_model):
    flags = "--tokenizer-worker-num 3 --admin-api-key admin --served-model-name tiny --log-requests"
    flags += " --max-running-requests 4 --max-total-tokens 20000 --enable-custom-logit-processor"
    flags += " --enable-metrics --bucket-time-to-first-token 1e-9 100"
    flags += " --tokenizer-metrics-allowed-custom-labels team --skip-tokenizer-init"
    flags += " --plugins tests.support.pacing"
    with Server(tmp_path_factory.mktemp("workers"), served_model, *flags.split()) as server:
        yield server.ready()
        children = server.children()
        server.process.kill()
        wait_until(lambda: have_ended(children))  # SIGKILL leaves no orphan.


@pytest.fixture
def lines(server):
    with lines_to(server) as lines:
        assert len(lines) == 3
        yield lines
    state = server.wait_for_requests(running=0)
    assert state["num_free_pages"] + state["num_cached_pages"] == state["num_pages"]
    assert "Traceback" not in server.log


def test_each_worker_gets_its_own_answers_and_draws_its_own_seeds(server, lines):
    def ask(line, first):
        body = {"input_ids": [first], "sampling_params": engines.GREEDY, "stream": True}
        return read_events(line.call("/generate", **body))[-1]["output_ids"]

    params = {"max_new_tokens": 16, "temperature": 100, "ignore_eos": True}
    draws = [line.call("/generate", input_ids=[1], sampling_params=params) for line in lines]
    assert len({tuple(draw["output_ids"]) for draw in draws}) == 3
    with ThreadPoolExecutor() as pool:
        together = list(pool.map(ask, lines, (5, 6, 7)))
    assert together == [ask(lines[0], first) for first in (5, 6, 7)]
    for draw in draws:
        assert f'Finish: {{"rid": "{draw["meta_info"]["id"]}"' in server.log
    assert server.log.count(READY) == 1


@pytest.mark.parametrize(("runner", "aborter"), [(0, 1), (1, 0), (1, 2)])
def test_any_worker_aborts_and_flushes_for_all(server, lines, runner, aborter):
    bystander = lines[3 - runner - aborter]
    bystander.send("/generate", **ENDLESS)
    server.wait_for_requests(running=4, waiting=60)
    lines[runner].send("/generate", **ENDLESS, rid="mine")
    server.wait_for_requests(running=4, waiting=124)
    lines[aborter].call("/abort_request", rid="mine")
    assert {r["meta_info"]["finish_reason"]["type"] for r in lines[runner].read()} == {"abort"}
    lines[aborter].send("/flush_cache")
    lines[aborter].read(400)
    lines[aborter].call("/abort_request", abort_all=True)
    assert lines[aborter].call("/flush_cache").startswith("Cache flushed")
    assert len(bystander.read()) == 64


def test_a_pause_and_an_update_hold_for_all(server, lines, served_model):
    lines[1].call("/pause_generation", mode="in_place")
    lines[2].send("/generate", **SHORT)
    server.wait_for_requests(running=0, waiting=1)
    wait_until(lambda: Scrape(lines[0].get("/metrics"))("num_queue_reqs") == 1)
    lines[1].call("/update_weights_from_disk", model_path=f"{served_model}/.", weight_version="2")
    lines[1].send("/update_weights_from_disk", model_path=f"{served_model}/no", weight_version="3")
    lines[1].read(400)
    lines[0].call("/continue_generation")
    assert lines[2].read()["meta_info"]["weight_version"] == "2"
    for line in lines:
        info = line.get("/model_info")
        assert (info["weight_version"], info["model_path"]) == ("2", f"{served_model}/.")
        assert info["model_type"] == "llama"
        assert line.get("/get_weight_version") == {"weight_version": "2"}


def test_metrics_have_sglang_s_names_and_are_summed_across_workers(lines):
    header = {"X-Custom-Labels": '{"team": "é"}'.encode()}
    prompt = {"prompt": list(range(70)), "max_tokens": 5, "ignore_eos": True}
    before = Scrape(lines[0].get("/metrics"))
    lines[0].call("/generate", header, **SHORT)
    lines[1].call("/v1/completions", header, **prompt)
    streamed = lines[2].call(
        "/generate", header, **SHORT | {"input_ids": prompt["prompt"]}, stream=True
    )
    cached = read_events(streamed)[-1]["meta_info"]["cached_tokens"]
    for line in lines:
        line.get("/health_generate")
    for line in lines:
        scrape = Scrape(line.get("/metrics"))
        ours = {"model_name": "tiny", "engine_type": "unified", "team": "é"}
        assert scrape("num_requests_total") - before("num_requests_total") == 3
        assert scrape("num_requests_total", **ours, is_streaming="true") == 1
        assert scrape("prompt_tokens_total", **ours) == 3 + 70 + 70
        assert scrape("generation_tokens_total", **ours) == 15
        assert scrape("cached_tokens_total", **ours, is_streaming="true") == cached > 0
        assert scrape("cached_tokens_total", **ours, cache_source="device") >= cached
        assert scrape("inter_token_latency_seconds_count", **ours) == 12
        assert scrape("e2e_request_latency_seconds_count", **ours) == 3
        assert scrape("queue_time_seconds_count") - before("queue_time_seconds_count") == 3
        buckets = scrape.find("time_to_first_token_seconds_bucket", **ours, is_streaming="false")
        assert {b.labels["le"]: b.value for b in buckets} == {"1e-09": 0, "100.0": 2, "+Inf": 2}
        parts = ("time_to_first_token", "inter_token_latency", "e2e_request_latency")
        first, later, whole = (scrape(f"{part}_seconds_sum", **ours) for part in parts)
        assert 0 < first < first + later <= whole
    gauges = "num_running_reqs num_queue_reqs gen_throughput cache_hit_rate num_used_tokens"
    for name in f"{gauges} token_usage num_retracted_reqs spec_accept_length".split():
        (sample,) = scrape.find(name, model_name="tiny", engine_type="unified")
        assert {"tp_rank", "pp_rank", "moe_ep_rank"} < sample.labels.keys()


def test_the_hit_rate_is_that_of_the_latest_prompt(lines):
    body = SHORT | {"input_ids": list(range(100, 0, -1))}
    cached = [lines[1].call("/generate", **body)["meta_info"]["cached_tokens"] for _ in "ab"]
    assert cached[1] > cached[0]
    wait_until(lambda: Scrape(lines[2].get("/metrics"))("cache_hit_rate") == cached[1] / 100)


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_ends_queued_and_running_requests_with_metrics_on(server, lines, stream):
    def scrape():
        return Scrape(lines[0].get("/metrics"))

    aborted = scrape()("num_aborted_requests_total")
    lines[1].send(
        "/v1/completions", prompt=[1], max_tokens=4000, ignore_eos=True, n=4, stream=stream, **SLOW
    )
    server.wait_for_requests(running=4)
    lines[2].send("/generate", **LONG, stream=stream)
    wait_until(lambda: scrape()("num_queue_reqs") == 1)
    busy = scrape()
    assert busy("num_running_reqs") == 4
    assert busy("token_usage") == busy("num_used_tokens") / 20000 > 0
    wait_until(lambda: scrape()("gen_throughput") > 0)
    lines[2].close()
    before = server.wait_for_requests(running=4, waiting=0)
    lines[1].close()
    assert server.wait_for_requests(running=0)["num_steps"] - before["num_steps"] < 1000
    wait_until(lambda: scrape()("num_aborted_requests_total") == aborted + 5)
    wait_until(lambda: scrape()("num_running_reqs") == scrape()("gen_throughput") == 0)


def test_named_and_custom_logit_processors_over_http(lines):
    class Force(CustomLogitProcessor):
        def __call__(self, logits, custom_param_list=None):
            for row, params in zip(logits, custom_param_list, strict=True):
                row[params["token"]] = 1e4
            return logits

    def ids(custom_params, **fields):
        params = engines.GREEDY | {"custom_params": custom_params}
        native = lines[1].call("/generate", input_ids=[5], sampling_params=params, **fields)
        fields |= {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
        other = lines[2].call("/v1/completions", prompt=[5], custom_params=custom_params, **fields)
        assert other["choices"][0]["token_ids"] == native["output_ids"]
        return native["output_ids"]

    usual = ids(None)
    assert not set(usual) & set(ids({"token_ids": usual}, logit_processors=["disallowed_tokens"]))
    assert ids({"token": 42}, custom_logit_processor=Force.to_str()) == [42] * 8


def test_the_step_loop_s_heap_is_frozen(lines):
    class Tell(CustomLogitProcessor):
        def __call__(self, logits, custom_param_list=None):
            import gc

            logits[:, 42 if gc.get_freeze_count() else 43] = 1e4
            return logits

    body = {"input_ids": [5], "sampling_params": engines.GREEDY}
    result = lines[1].call("/generate", custom_logit_processor=Tell.to_str(), **body)
    assert set(result["output_ids"]) == {42}


def test_workers_need_a_child_process(tiny_llama, capsys):
    line = ["serve", "--model", tiny_llama, "--port=0", "--in-process", "--tokenizer-worker-num=2"]
    assert main(line) == 2
    assert "--in-process" in capsys.readouterr().err


@pytest.fixture
def own_server(request, tmp_path, served_model):
    flags = "--skip-tokenizer-init --max-running-requests 1 --max-total-tokens 5000 --stream-output"
    flags += " --tokenizer-worker-num 3 --plugins tests.support.pacing"
    flags += f" --drain-timeout {getattr(request, 'param', 2)}"
    with Server(tmp_path, served_model, *flags.split()) as server:
        yield server
    assert "Traceback" not in server.log


@pytest.mark.parametrize("own_server", [600], indirect=True)
def test_when_a_worker_dies_the_others_finish_and_the_server_exits(own_server):
    server = own_server.ready()
    children = server.children()
    with lines_to(server) as lines:
        lines[1].send("/generate", **ENDLESS)
        server.wait_for_requests(running=1, waiting=63)
        lines[2].send("/generate", **SHORT)
        server.wait_for_requests(running=1, waiting=64)
        http_processes(server)[1].kill()
        assert lines[2].read()["meta_info"]["finish_reason"]["type"] == "length"
    assert server.process.wait(60) == 1
    assert "HTTP worker" in server.log.splitlines()[-1]
    assert have_ended(children)


@pytest.mark.full
@pytest.mark.parametrize(
    ("event", "own_server"),
    [("signal", 2), ("two signals", 600), ("dead loop", 600)],
    indirect=["own_server"],
)
def test_every_worker_s_requests_end_properly(own_server, event):
    server = own_server.ready()
    children = server.children()
    with lines_to(server) as lines, ThreadPoolExecutor() as pool:
        for line in lines:
            line.send("/generate", **ENDLESS, stream=True)
        answers = [pool.submit(line.read) for line in lines]
        wait_until(lambda: server.state()["num_waiting_reqs"] > 128)
        if event == "dead loop":
            (loop,) = set(children) - set(http_processes(server))
            loop.kill()
        else:
            os.killpg(server.process.pid, signal.SIGTERM)
        if event == "two signals":
            wait_until(lambda: "Shutting down" in server.log)
            server.process.send_signal(signal.SIGINT)
        for last in (read_events(answer.result())[-1] for answer in answers):
            if event == "signal":
                assert last["meta_info"]["finish_reason"]["type"] == "abort"
            else:
                assert last["error"]["code"] == 500
    assert server.process.wait(60) == (event == "dead loop")
    assert have_ended(children)


@pytest.mark.full
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_during_start_up_leaves_no_worker(own_server, number):
    server = own_server.connect()
    wait_until(lambda: len(server.children()) == 3)
    children = server.children()
    assert server.http.get("/health").status_code == 503
    server.process.send_signal(number)
    wait_until(lambda: have_ended(children))


@pytest.mark.full
def test_an_engine_that_joins_can_come_and_go(tiny_llama):
    with engines.small_engine(tiny_llama, in_process=False, **engines.ROOMY) as owner:
        assert owner.update_weights_from_disk(tiny_llama, weight_version="1")[0]
        with owner.share() as ticket, Engine.join(ticket) as guest:
            assert guest.weight_version == "1"
            assert engines.plain_request(guest) == engines.plain_request(owner)
            with pytest.raises(ConfigurationError, match="has been used"):
                Engine.join(ticket)
            _running = guest.generate(None, engines.ENDLESS, engines.PROMPT, stream=True)
            guest.shutdown()
            engines.assert_at_rest(owner)
        with owner.share() as ticket:
            guest = Engine.join(ticket)
            stream = guest.generate(None, engines.ENDLESS, engines.PROMPT, stream=True)
        with pytest.raises(EngineError, match="no longer shared"):
            list(stream)
        engines.assert_at_rest(owner)
