"""Middleware and observers, and our own plugins that are made of them."""

import asyncio
import json
import logging
import threading
from dataclasses import replace

import pytest

from graftwork import Engine
from graftwork.api import ConfigurationError, EngineError, Provider, RequestError, hookimpl
from graftwork.api.middleware import Caller, Middleware
from graftwork.api.observers import Observer
from graftwork.cli import main
from tests.support.engines import (
    ENDLESS,
    GREEDY,
    PLATFORMS,
    PROMPT,
    ROOMY,
    assert_at_rest,
    plain_request,
    platform_keywords,
    small_engine,
    wait_until,
)
from tests.support.telemetry import Scrape, attributes, grpc_collector, http_collector


class Cap(Middleware):
    def process(self, request):
        match request.prompt:
            case "refuse":
                raise RequestError("Not that.")
            case "crash":
                raise KeyError("a secret")
            case "spoil":
                return replace(request, prompt=[-1])
            case "swap":
                return replace(request, prompt=PROMPT)
        params = {**request.sampling_params, "max_new_tokens": 3}
        return replace(request, sampling_params=params, metadata={"by": ["cap"]})


class Sign(Middleware):
    def process(self, request):
        by = [*request.metadata.get("by", ()), request.headers.get("user", "sign")]
        return replace(request, metadata={"by": by})


class Diary(Observer):
    def __init__(self, context):
        self.events, self.ended, self.figures, self.closed = [], [], [], False

    def request_started(self, request):
        self.events.append((request.rid, "start"))

    def first_token(self, request):
        self.events.append((request.rid, 1))

    def later_tokens(self, request, count, seconds):
        self.events.append((request.rid, count))

    def request_ended(self, request):
        self.events.append((request.rid, request.finish_reason["type"]))
        self.ended.append(request)

    def loop_reported(self, figures):
        self.figures.append(figures)

    def close(self):
        self.closed = True

    def of(self, rid):
        return [event for name, event in self.events if name == rid]


class Broken(Observer):
    def fail(self, *_):
        raise ValueError("broken")

    request_started = first_token = later_tokens = request_ended = loop_reported = close = fail


class Plugin:
    @hookimpl
    def graftwork_middleware(self):
        return [Provider("cap", Cap), Provider("sign", Sign)]

    @hookimpl
    def graftwork_observers(self):
        return [Provider("diary", Diary), Provider("broken", Broken)]


def hooked(path, **options):
    return small_engine(path, **options | {"plugins": [Plugin(), *options.get("plugins", ())]})


@pytest.fixture(scope="module")
def screened(tiny_llama):
    with hooked(tiny_llama, middleware=["cap", "sign"], observers=["diary"]) as engine:
        yield engine


def test_installed_hooks_are_off_until_enabled(tiny_llama):
    with hooked(tiny_llama) as engine:
        assert not engine.observers
        assert len(engine.generate("refuse", GREEDY)["output_ids"]) == 8


def test_middleware_rewrites_each_prompt_in_the_order_given(screened, tiny_llama):
    with Caller(headers={"user": "ann"}).calling():
        results = asyncio.run(screened.async_generate(["a", "b"], GREEDY | {"n": 2}, rid="r"))
    assert [r["meta_info"]["id"] for r in results] == ["r_0", "r_1", "r_2", "r_3"]
    assert [len(result["output_ids"]) for result in results] == [3] * 4
    assert screened.observers["diary"].ended[-1].metadata == {"by": ["cap", "ann"]}
    with hooked(tiny_llama, middleware=["sign", "cap"], observers=["diary"]) as engine:
        plain_request(engine)
        assert engine.observers["diary"].ended[-1].metadata == {"by": ["cap"]}


def test_vectors_cannot_slip_past_middleware(screened):
    with pytest.raises(RequestError, match="can't read input_embeds"):
        screened.generate(input_embeds=[[0.0] * 64])


def test_a_rewritten_prompt_is_used_and_checked(screened):
    assert screened.generate("swap", GREEDY)["output_ids"][:3] == plain_request(screened)
    with pytest.raises(RequestError, match="token ids"):
        screened.generate("spoil")
    with pytest.raises(EngineError, match="both texts and ids"):
        screened.generate(["swap", "a"])


@pytest.mark.parametrize("given", [{"input_ids": 5}, {"input_ids": [1, "a"]}, {"input_ids": []}])
def test_bad_input_is_still_the_caller_s_fault(screened, given):
    with pytest.raises(RequestError):
        screened.generate(**given)


def test_a_refusal_or_a_crash_ends_only_that_call(screened, caplog):
    seen = len(screened.observers["diary"].events)
    with pytest.raises(RequestError, match="Not that"):
        screened.generate(["fine", "refuse"])
    with pytest.raises(EngineError, match=r"middleware 'cap' \(Plugin\) failed with KeyError\.$"):
        screened.generate("crash")
    assert "a secret" in caplog.text
    with Caller(is_probe=True).calling():
        assert_at_rest(screened)
    assert len(screened.observers["diary"].events) == seen


@pytest.mark.parametrize("option", ["middleware", "observers"])
def test_an_unknown_name_is_refused_before_the_model_is_read(option, tiny_llama, capsys):
    with pytest.raises(ConfigurationError, match="named 'nope'"):
        Engine(model_path="absent", **{option: ["nope"]})
    assert main(["serve", "--model", tiny_llama, "--port=0", f"--{option}=nope", "--dry-run"]) == 2
    assert "named 'nope'" in capsys.readouterr().err


@pytest.mark.parametrize("platform", PLATFORMS)
def test_observers_hear_of_every_request_once_however_it_ends(tiny_llama, platform, caplog):
    options = ROOMY | platform_keywords(platform) | {"chunked_prefill_size": 16}
    with hooked(tiny_llama, observers=["broken", "diary"], **options) as engine:
        diary = engine.observers["diary"]
        whole = engine.generate(None, GREEDY, list(range(40)), rid="whole")
        list(engine.generate(None, GREEDY, list(range(40)), rid="stream", stream=True))
        engine.generate(None, {"max_new_tokens": 0}, PROMPT, rid="none")
        live = {
            rid: engine.generate(None, ENDLESS, PROMPT, rid=rid, stream=True)
            for rid in ("left", "aborted", "cut")
        }
        wait_until(lambda: diary.figures[-1].num_running_reqs == 3 and len(diary.of("cut")) > 2)
        live["left"].close()
        engine.abort_request("aborted")
        list(live["aborted"])
    assert diary.of("whole") == ["start", 1, 7, "length"]
    assert diary.of("stream") == ["start", *[1] * 8, "length"]
    assert diary.of("none") == ["start", "length"]
    endings = [[event for event in diary.of(rid) if event != 1] for rid in live]
    assert endings == [["start", "abort"], ["start", "abort"], ["start", "error"]]
    first, second = diary.ended[:2]
    assert (first.output_ids, len(first.prefills)) == (whole["output_ids"], 3)
    assert (first.cached_tokens, second.cached_tokens > 0) == (0, True)
    moments = [first.received_at, first.submitted_at, *first.enqueued, first.prefills[0][0]]
    moments += [first.prefills[-1][1], first.first_token_at, first.ended_at]
    assert moments == sorted(moments)
    assert diary.closed
    assert caplog.text.count("The observer 'broken' (Plugin) failed") == 6


@pytest.mark.parametrize("level", range(4))
def test_request_logs_by_level(tiny_llama, caplog, level):
    prompt = 'first\n[00:00:00] ERROR "forged"\u2028\x1b[2J\x9b %s 한' + "x" * 300 + "MIDDLE"
    prompt += "x" * 300 + "last"
    with small_engine(tiny_llama, log_requests=True, log_requests_level=level, **ROOMY) as engine:
        result = engine.generate(prompt, GREEDY | {"stop": "stop word"}, rid="%s name")
    lines = [r.getMessage() for r in caplog.records if r.name == "graftwork.requests"]
    assert all(line.isprintable() for line in lines)
    start, end = (json.loads(line.partition(": ")[2]) for line in lines)
    assert start["rid"] == end["rid"] == "%s name"
    assert end["prompt_tokens"] == result["meta_info"]["prompt_tokens"]
    assert (end["completion_tokens"], end["finish_reason"]["type"]) == (8, "length")
    shown = [word in lines[0] for word in ("stop word", "first", "last", "MIDDLE")]
    assert shown == [level >= 1, level >= 2, level >= 2, level >= 3]
    assert ("output" in end) == (level >= 2)
    assert level < 3 or start["prompt"].endswith(prompt)


def test_the_log_level_comes_from_the_environment_unless_given(tiny_llama, monkeypatch):
    monkeypatch.setenv("SGLANG_LOGGING_LEVEL", "WARN")
    for given, expected in (({}, logging.WARNING), ({"log_level": "error"}, logging.ERROR)):
        with small_engine(tiny_llama, **given):
            assert logging.getLogger("graftwork").level == expected
    monkeypatch.setenv("SGLANG_LOGGING_LEVEL", "loud")
    with pytest.raises(ConfigurationError, match=r"SGLANG_LOGGING_LEVEL.*debug"):
        small_engine(tiny_llama)


def test_custom_labels_stay_text_and_are_bounded(tiny_llama):
    options = {"tokenizer_metrics_allowed_custom_labels": ["team"], "max_custom_label_sets": 2}
    odd = 'a"} 1 \\n{한'
    with small_engine(tiny_llama, enable_metrics=True, **options) as engine:
        for team in (odd, 7, "c", "d", odd, None):
            with Caller(headers={"x-custom-labels": json.dumps({"team": team, "x": 1})}).calling():
                engine.generate("a", GREEDY, metadata={"custom_labels": {"team": "forged"}})
        for header in ("[]", "{", json.dumps({"team": "x" * 129}), '{"team": "\\ud800"}'):
            caller = Caller(headers={"x-custom-labels": header})
            with caller.calling(), pytest.raises(RequestError, match="x-custom-labels"):
                plain_request(engine)
        found = Scrape(engine.observers["prometheus"].render().decode()).find("num_requests_total")
    assert {s.labels["team"]: s.value for s in found} == {odd: 2, "7": 1, "__other__": 2, "": 1}


def test_metrics_take_the_operators_buckets_and_header(tiny_llama):
    edges = {
        "time_to_first_token": [1e-9, 900.0],
        "inter_token_latency": [2e-9, 800.0],
        "e2e_request_latency": [3e-9, 700.0],
    }
    options = {f"bucket_{name}": values for name, values in edges.items()}
    options |= {"tokenizer_metrics_allowed_custom_labels": ["team"]}
    options |= {"tokenizer_metrics_custom_labels_header": "X-Team"}
    headers = {"x-team": '{"team": "named"}', "x-custom-labels": '{"team": "usual"}'}
    with small_engine(tiny_llama, enable_metrics=True, **options) as engine:
        with Caller(headers=headers).calling():
            plain_request(engine)
        scrape = Scrape(engine.observers["prometheus"].render().decode())
    for (name, values), count in zip(edges.items(), (1, 7, 1), strict=True):
        found = scrape.find(f"{name}_seconds_bucket", team="named")
        assert [float(sample.labels["le"]) for sample in found] == [*values, float("inf")]
        assert found[-1].value == count
    assert not scrape.find("num_requests_total", team="usual")


def test_retractions_are_counted(tiny_llama):
    options = {"max_total_tokens": 128, "page_size": 16, "schedule_conservativeness": 0}
    with small_engine(tiny_llama, enable_metrics=True, **options) as engine:
        results = engine.generate(None, GREEDY | {"max_new_tokens": 60}, [[5], [6], [7], [8]])
        retractions = sum(result["meta_info"]["num_retractions"] for result in results)
        metrics = engine.observers["prometheus"]
        wait_until(lambda: Scrape(metrics.render().decode())("num_running_reqs") == 0)
        engine.get_server_info()
        scrape = Scrape(metrics.render().decode())
    assert scrape("num_retracted_requests_total") == retractions > 0
    assert scrape("time_to_first_token_seconds_count") == scrape("queue_time_seconds_count") == 4


@pytest.mark.parametrize(
    "options",
    [
        {"bucket_time_to_first_token": [2, 1]},
        {"bucket_e2e_request_latency": [float("nan")]},
        {"tokenizer_metrics_allowed_custom_labels": ["a-b"]},
        {"tokenizer_metrics_allowed_custom_labels": ["model_name"]},
        {"otlp_traces_endpoint": "localhost:port"},
        {"log_requests_level": 4},
    ],
)
def test_bad_telemetry_options_are_named(options):
    with pytest.raises(ConfigurationError, match=next(iter(options))):
        Engine(model_path="absent", **options)


@pytest.mark.parametrize("receiver", [grpc_collector, http_collector])
def test_a_trace_has_sglang_s_spans_and_continues_the_caller_s(tiny_llama, receiver, monkeypatch):
    monkeypatch.setattr("graftwork_telemetry_opentelemetry.observer.FLUSH_SECONDS", 60)
    trace, parent = "ab" * 16, "cd" * 8
    with receiver() as collector:
        options = {"oltp_traces_endpoint": collector.endpoint, "chunked_prefill_size": 16}
        with small_engine(tiny_llama, enable_trace=True, **options) as engine:
            for rid, header in (
                ("followed-one", f"00-{trace}-{parent}-01"),
                ("unsampled", f"00-{'ef' * 16}-{parent}-00"),
                ("garbled", "nonsense"),
            ):
                with Caller(headers={"traceparent": header}).calling():
                    engine.generate(None, GREEDY, list(range(20)), rid=rid)
    assert collector.services == {"sglang"}
    roots = {span.name: span for span in collector.spans if span.name.startswith(" Req")}
    assert {name: span.parent_span_id.hex() for name, span in roots.items()} == {
        " Req followed": parent,
        " Req garbled": "",
    }
    assert attributes(roots[" Req followed"])["gen_ai.usage.completion_tokens"] == 8
    spans = {span.span_id: span for span in collector.spans if span.trace_id.hex() == trace}
    children = {}
    for span in spans.values():
        if above := spans.get(span.parent_span_id):
            children.setdefault(above.name, []).append(span.name)
            assert above.start_time_unix_nano <= span.start_time_unix_nano
            assert span.start_time_unix_nano <= span.end_time_unix_nano <= above.end_time_unix_nano
    assert children == {
        " Req followed": ["Tokenizer", "Scheduler"],
        "Tokenizer": ["tokenize", "api_server_dispatch"],
        "api_server_dispatch": ["dispatch"],
        "Scheduler": ["request_process", "prefill_waiting", "prefill_forward", "decode_forward"],
        "prefill_forward": ["chunked_prefill"] * 2,
        "decode_forward": ["decode_loop"],
    }


def test_traces_take_the_operators_service_name(tiny_llama, monkeypatch):
    monkeypatch.setattr("graftwork_telemetry_opentelemetry.observer.FLUSH_SECONDS", 60)
    with http_collector() as collector:
        options = {"otlp_traces_endpoint": collector.endpoint, "otlp_service_name": "acme"}
        with small_engine(tiny_llama, enable_trace=True, **options) as engine:
            plain_request(engine)
    assert collector.services == {"acme"}


def test_a_disaggregated_server_names_its_role(tiny_llama, monkeypatch):
    monkeypatch.setattr("graftwork_telemetry_opentelemetry.observer.FLUSH_SECONDS", 60)
    options = {"disaggregation_mode": "decode", "disaggregation_transfer_backend": "fake"}
    with http_collector() as collector:
        options |= {"enable_trace": True, "otlp_traces_endpoint": collector.endpoint}
        with small_engine(tiny_llama, enable_metrics=True, **options) as engine:
            engine.generate(None, GREEDY, PROMPT, rid="a")
            scrape = Scrape(engine.observers["prometheus"].render().decode())
    assert scrape("num_requests_total", engine_type="decode") == 1
    assert "decode Req a" in {span.name for span in collector.spans}


def test_a_collector_that_hangs_holds_up_neither_requests_nor_shutdown(tiny_llama, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "120")
    monkeypatch.setattr("graftwork_telemetry_opentelemetry.observer.FLUSH_SECONDS", 0.1)
    answer = threading.Event()
    with http_collector(answer) as collector:
        options = {"enable_trace": True, "otlp_traces_endpoint": collector.endpoint}
        with small_engine(tiny_llama, **options) as engine:
            plain_request(engine)
            num_received = wait_until(lambda: len(collector.spans))
            assert len(engine.generate(None, GREEDY, [PROMPT] * 20)) == 20
        assert len(collector.spans) == num_received  # The first export is still unanswered.
        answer.set()
        wait_until(lambda: sum(span.name == "Tokenizer" for span in collector.spans) == 21)
