"""`graftwork bench`."""

import json
import threading
import time

import pytest

from graftwork_commands_bench.report import summarize
from graftwork_commands_bench.streams import Trace
from tests.support.mock_server import event, mock_server

SMALL = ["--num-prompts=6", "--input-len=10", "--output-len=5", "--json"]
IDS = ["--prompt-format=ids", "--vocab-size=256"]
STREAM = [
    b": a comment\n\n",
    event({"choices": [{"delta": {"role": "assistant", "content": ""}}]}),
    *(event({"choices": [{"delta": {"content": text}}]}) for text in ("a", "é", "[DONE]")),
    event({"choices": [{"delta": {}, "finish_reason": "length"}]}),
    b"data: [DONE]\n\n",
]


def report_of(outcome):
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)


@pytest.mark.parametrize(
    "flags", [["--route=completions", *IDS], ["--route=generate", *IDS], ["--route=chat"], []]
)
def test_each_route_is_measured_with_the_server_s_counts(graftwork, served, flags):
    report = report_of(graftwork("bench", "--url", served.url, *SMALL, *flags))
    assert (report["completed"], report["failed"], report["total_output_tokens"]) == (6, 0, 30)
    inputs = report["total_input_tokens"]
    assert inputs == 60 if IDS[0] in flags else inputs > 60
    assert 0 < report["median_ttft_ms"] <= report["p99_ttft_ms"] <= report["max_e2e_latency_ms"]


def test_offline_throughput_counts_the_shared_prefixes(graftwork, model_flags):
    flags = ["--shared-prefix-len=32", "--num-prefixes=2", "--max-running-requests=1"]
    report = report_of(graftwork("bench", *model_flags, *SMALL, *flags))
    assert (report["total_input_tokens"], report["total_output_tokens"]) == (6 * 42, 30)
    assert 4 * 32 <= report["cached_tokens"] < 5 * 32
    assert report["output_throughput"] == pytest.approx(30 / report["duration"])


@pytest.mark.parametrize("size", [1, 7, 10_000])
def test_a_stream_reads_the_same_wherever_it_is_cut(size):
    data, trace = b"".join(STREAM), Trace(sent=0)
    for start in range(0, len(data), size):
        trace.feed(data[start : start + size], 1)
    trace.finish(2)
    assert (trace.error, trace.output_tokens) == (None, 3)


def test_the_figures_are_those_worked_out_by_hand():
    report = summarize(
        [
            Trace(sent=0, ended=4, arrivals=[1, 2, 4]),
            Trace(sent=2, ended=8, arrivals=[5, 8]),
            Trace(sent=3, ended=10, arrivals=[3.5], error="It broke."),
        ]
    )
    expected = {
        "duration": 10,
        "output_throughput": 0.5,
        "mean_ttft_ms": 2000,
        "median_itl_ms": 2000,
        "p90_itl_ms": 2800,
        "mean_tpot_ms": 2250,
        "max_e2e_latency_ms": 6000,
        "concurrency": 1,
        "max_concurrent_requests": 2,
        "failed": 1,
    }
    assert {key: report[key] for key in expected} == pytest.approx(expected)


def test_concurrency_is_reached_and_never_passed(graftwork):
    trio = threading.Barrier(3, timeout=60)

    def answer(body):
        trio.wait()
        return 200, STREAM

    with mock_server(answer) as server:
        flags = ["--max-concurrency=3", "--warmup-requests=0"]
        report = report_of(graftwork("bench", "--url", server.url, *SMALL, *flags))
    assert (report["completed"], report["max_concurrent_requests"]) == (6, 3)


def test_a_rate_spreads_requests_and_a_bare_server_will_do(graftwork, tmp_path):
    arrivals = []
    file = tmp_path / "runs.jsonl"
    flags = ["--num-prompts=30", "--request-rate=100", "--api-key=secret", "--output-file", file]
    extra = ["--extra-body", '{"stream_options": null, "top_p": 0.5}', "--disable-ignore-eos"]
    with mock_server(lambda body: arrivals.append(time.monotonic()) or (200, STREAM)) as server:
        outcome = graftwork("bench", "--url", server.url, *flags, *extra)
    report = json.loads(file.read_text())
    assert arrivals[-1] - arrivals[0] > 0.2  # The first is a warm-up, before the schedule starts.
    assert (report["total_output_tokens"], report["total_input_tokens"]) == (90, None)
    assert "each chunk counts as one token" in outcome.out
    assert "secret" not in file.read_text()
    _, key, body = server.seen[-1]
    assert (key, body["model"], body["top_p"]) == ("Bearer secret", "mock", 0.5)
    assert not body.keys() & {"ignore_eos", "stream_options"}


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda: (503, [b"Full"]), "Status 503: Full"),
        (lambda: (200, STREAM[:3]), "without a finish reason"),
        (lambda: (200, [*STREAM[:3], event({"error": {"message": "Oops"}})]), "Oops"),
        (lambda: (200, [b"data: <html>\n\n"]), "malformed"),
    ],
)
def test_failures_are_counted_apart(graftwork, answer, message):
    with mock_server(lambda body: answer()) as server:
        outcome = graftwork("bench", "--url", server.url, *SMALL, "--warmup-requests=0")
    report = json.loads(outcome.out)
    assert (outcome.status, report["failed"], report["mean_ttft_ms"]) == (1, 6, None)
    assert message in outcome.err


def test_a_silent_server_is_a_timeout(graftwork):
    over = threading.Event()

    def silence():
        over.wait(120)
        yield b""

    with mock_server(lambda body: (200, silence())) as server:
        flags = ["--warmup-requests=0", "--request-timeout=0.1", "--model=mock"]
        outcome = graftwork("bench", "--url", server.url, *SMALL, *flags)
        over.set()
    assert (outcome.status, json.loads(outcome.out)["failed"]) == (1, 6)
    assert "Timeout" in outcome.err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_dataset_is_sent_as_written(graftwork, tmp_path, encoding):
    file = tmp_path / "prompts.jsonl"
    rows = '{"prompt": "é\u2028", "max_tokens": 2}\r\n\r\n{"conversations": [{"value": "b"}]}'
    file.write_bytes(rows.encode(encoding))
    with mock_server(lambda body: (200, STREAM)) as server:
        flags = ["--url", server.url, "--dataset", file, "--warmup-requests=0"]
        assert graftwork("bench", *flags).status == 0
        file.write_bytes((rows + "\n{}").encode(encoding))
        assert "line 4 needs a `prompt`" in graftwork("bench", *flags).err
    sent = {body["prompt"]: body["max_tokens"] for *_, body in server.seen}
    assert sent == {"é\u2028": 2, "b": 128}


def test_half_an_emoji_in_a_dataset_costs_only_that_character(graftwork, tmp_path):
    file = tmp_path / "prompts.json"
    file.write_text(json.dumps([{"prompt": "a\ud83d"}, {"conversations": [{"value": "\ude00b"}]}]))
    with mock_server(lambda body: (200, STREAM)) as server:
        flags = ["--url", server.url, "--dataset", file, "--warmup-requests=0"]
        assert graftwork("bench", *flags).status == 0
    assert {body["prompt"] for *_, body in server.seen} == {"a?", "?b"}


def test_a_flag_that_would_do_nothing_is_refused(graftwork, served, model_flags, tmp_path):
    url = ["--url", served.url]
    for flags, message in [
        ([], "Give --url"),
        ([*model_flags, "--request-rate=2"], "--request-rate needs --url"),
        ([*url, "--dtype=half"], "--dtype can't change a server"),
        ([*url, "--dataset=x", "--input-len=3"], "--input-len is for random prompts"),
        ([*url, "--route=chat", *IDS], "takes text"),
        ([*url, '--extra-body={"sampling_params": 5}'], "must be a JSON object"),
        ([*url, "--output-file", tmp_path], "Can't write"),
    ]:
        outcome = graftwork("bench", *flags)
        assert outcome.status == 2
        assert message in outcome.err
