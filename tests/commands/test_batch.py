"""`graftwork batch`."""

import errno
import json
import os
import signal
import subprocess
import sys

import pytest
from openai.types.chat import ChatCompletion

from graftwork import Engine
from graftwork.api import ConfigurationError
from graftwork_commands_batch.inputs import read_input
from graftwork_commands_batch.results import Results
from tests.support.engines import wait_until
from tests.support.pacing import gated

GREEDY = {"temperature": 0, "max_tokens": 4, "ignore_eos": True}
CHAT = {"messages": [{"role": "user", "content": "Grüß\u2028dich"}], **GREEDY}


def line(custom_id, url="/v1/completions", **body):
    body = body or {"prompt": f"Prompt {custom_id}", **GREEDY}
    request = {"custom_id": custom_id, "method": "POST", "url": url, "body": body}
    return json.dumps(request, ensure_ascii=False)


def write(path, lines):
    path.write_text("".join(f"{text}\n" for text in lines))
    return path


def rows_of(path):
    rows = [json.loads(text) for text in path.read_text().splitlines()]
    return sorted(rows, key=lambda row: row["graftwork"]["line"])


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def batch(graftwork, model_flags, tmp_path, output):
    return lambda lines, *flags: graftwork(
        "batch", write(tmp_path / "in.jsonl", lines), "-o", output, *model_flags, *flags
    )


def test_rows_hold_what_the_routes_answer(batch, output, served):
    echo = {"prompt": "a\u2028b\x85", "echo": True, "logprobs": 1, **GREEDY}
    native = {"input_ids": [5, 6], "sampling_params": {"max_new_tokens": 3, "ignore_eos": True}}
    lines = [line("a", "/v1/chat/completions", **CHAT), line("b", **echo)]
    outcome = batch([*lines, line(3, "/generate", **native)])
    assert outcome.status == 0
    assert "3/3" in outcome.err
    rows = rows_of(output)
    assert [(row["custom_id"], row["error"]) for row in rows] == [
        ("a", None),
        ("b", None),
        (3, None),
    ]
    chat, completion, generated = (row["response"]["body"] for row in rows)
    expected = served.call("/v1/chat/completions", **CHAT)
    assert (
        ChatCompletion.model_validate(chat).usage.total_tokens == expected["usage"]["total_tokens"]
    )
    assert chat["choices"] == expected["choices"]
    expected = served.call("/v1/completions", **echo)["choices"][0]
    assert completion["choices"][0]["text"] == expected["text"]
    assert completion["choices"][0]["logprobs"]["tokens"] == expected["logprobs"]["tokens"]
    assert len(generated["output_ids"]) == 3


def test_each_bad_line_gets_a_row_that_names_it(batch, output):
    cases = [
        ('{"custom_id": "cut', "truncated"),
        ('"text"', "must be a JSON object"),
        ('{"url": "/v1/completions", "body": {}}', "custom_id is missing"),
        (line("good"), "already used on line 1"),
        (line("get").replace("POST", "GET"), "must be POST"),
        (line("admin", "/flush_cache"), "url must be"),
        (line("unknown", "/v1/nothing"), "Not Found"),
        (line("stream", prompt="a", stream=True), "can't stream"),
        (line("twice", prompt="a", max_tokens=1, maxTokens=2), "max_tokens twice"),
        (line("quoted", prompt="a", max_tokens="four"), "max_tokens"),
        (line("long", prompt="a" * 600), "512"),
        (line("nan", prompt="a", temperature=float("nan")), "malformed"),
        ('{"deep": ' + "[" * 100_000, "recursion"),
    ]
    outcome = batch([line("good"), "", *(text for text, _ in cases)])
    good, *bad = rows_of(output)
    assert (outcome.status, good["error"]) == (0, None)
    assert f"1 succeeded and {len(cases)} failed" in outcome.err
    for number, (row, (_, reason)) in enumerate(zip(bad, cases, strict=True), 3):
        assert row["error"]["message"].startswith(f"Line {number}: ")
        assert reason in row["error"]["message"]
        assert row["custom_id"] != "good"


def test_a_server_s_limit_on_its_queue_fails_no_line(batch):
    lines = [line(name, prompt="a", n=3, max_tokens=1) for name in "ab"]
    outcome = batch(lines, "--max-running-requests=1", "--max-queued-requests=1")
    assert "2 succeeded" in outcome.err
    assert "--max-queued-requests has no effect" in outcome.err


def test_a_dry_run_lists_the_bad_lines_and_writes_nothing(batch, output):
    outcome = batch(["bad", line("a"), line("a")], "--dry-run")
    assert (outcome.status, output.exists()) == (2, False)
    assert [f"Line {number}:" in outcome.err for number in (1, 2, 3)] == [True, False, True]


CLEAN = f"{line('a', '/v1/chat/completions', **CHAT)}\n{line('b')}\n"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "\n\ufeff").encode(),
        f"\n \n{CLEAN}".replace("}\n", "}\t\n\n").rstrip().encode(),
        CLEAN.replace("custom_id", "custom-id").replace("max_tokens", "max-tokens").encode(),
        CLEAN.replace("custom_id", "customId").replace("max_tokens", "maxTokens").encode(),
    ],
    ids=["bom", "utf-16", "crlf", "cr", "joined", "blank", "hyphens", "camel"],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(tmp_path, saved):
    def requests(data):
        (tmp_path / "in").write_bytes(data)
        return [(r.custom_id, r.url, r.body) for r in read_input(tmp_path / "in").items]

    assert requests(saved) == requests(CLEAN.encode())


def test_another_encoding_spoils_only_its_own_line(tmp_path):
    (tmp_path / "in").write_bytes(f"{line('é')}\n{line('b')}".encode("cp1252"))
    bad, good = read_input(tmp_path / "in").items
    assert (bad.line, "UTF-8" in bad.reason, good.custom_id) == (1, True, "b")


@pytest.mark.parametrize(
    ("lines", "message"), [([" "], "no requests"), (["[", line("a"), "]"], "Line 1 of")]
)
def test_a_file_that_is_not_json_lines_is_refused(batch, output, lines, message):
    outcome = batch(lines)
    assert (outcome.status, output.exists()) == (2, False)
    assert message in outcome.err


def test_a_run_cut_at_any_byte_resumes_to_the_same_file(tmp_path, output, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    given = read_input(write(tmp_path / "in", [line("é"), "bad", line("c")]))

    def run():
        with Results(output, given.digest, "m") as results:
            for item in (item for item in given.items if item.line not in results.done):
                if item.custom_id:
                    results.add_response(item, 200, b'{"text":"\\n"}')
                else:
                    results.add_bad_line(item)
        return output.read_bytes()

    whole = run()
    for size in range(len(whole)):
        output.write_bytes(whole[:size])
        assert run() == whole, size


def test_it_resumes_only_onto_its_own_results(batch, output):
    assert batch(["bad"]).status == 1
    ours = output.read_text()
    for before, lines, flags, message in [
        (ours, ["bad", "worse"], [], "different input"),
        (ours, ["bad"], ["--served-model-name=other"], "from the model"),
        (ours.replace('"version":1', '"version":2'), ["bad"], [], "format version 2"),
        (ours + "My notes", ["bad"], [], "Line 2 of"),
        (line("a"), ["bad"], [], "Line 1 of"),
    ]:
        output.write_text(before)
        outcome = batch(lines, *flags)
        assert (outcome.status, output.read_text()) == (2, before)
        assert message in outcome.err


def test_two_runs_never_share_a_file(output):
    with Results(output, "digest", "m"), pytest.raises(ConfigurationError, match="Another run"):
        Results(output, "digest", "m")


def test_a_dead_engine_or_a_full_disk_leaves_its_lines_to_the_next_run(batch, output, monkeypatch):
    lines, generate = [line(name) for name in "abcdef"], Engine.async_generate

    async def die_at_c(engine, **arguments):
        if arguments["prompt"] == "Prompt c":
            engine.shutdown()
        return await generate(engine, **arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "async_generate", die_at_c)
        assert batch(lines, "--max-concurrency=1").status == 1
    assert [row["custom_id"] for row in rows_of(output)] == ["a", "b"]

    def write_part(descriptor, data, write=os.write):
        if data.startswith(b'{"id":"batch_req_'):
            write(descriptor, data[:100])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(descriptor, data)

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", write_part)
        outcome = batch(lines)
    assert (outcome.status, "Can't write" in outcome.err) == (1, True)

    assert batch(lines).status == 0
    assert [(row["custom_id"], row["error"]) for row in rows_of(output)] == [
        (name, None) for name in "abcdef"
    ]


def test_after_sigkill_no_row_is_lost_or_doubled(batch, model_flags, tmp_path, output):
    lines = [line(f"r{number}") for number in range(150)]
    lines[-1] = line("r149", prompt="Last", **GREEDY, **gated(go := tmp_path / "go"))
    file, plugin = write(tmp_path / "in.jsonl", lines), "--plugins=tests.support.pacing"
    command = [sys.executable, "-m", "graftwork", "batch", file, "-o", output, *model_flags]
    with subprocess.Popen([*command, plugin, "--max-concurrency=2"]) as process:
        wait_until(lambda: output.exists() and output.stat().st_size > 2000, 120)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    kept = output.read_bytes().rpartition(b"\n")[0]
    go.touch()
    assert batch(lines, plugin).status == 0
    assert output.read_bytes().startswith(kept)
    assert [row["custom_id"] for row in rows_of(output)] == [f"r{n}" for n in range(150)]

    whole = output.read_bytes()
    assert "already has 150 of 150" in batch(lines).err
    assert output.read_bytes() == whole


def test_a_line_may_use_the_routes_of_a_default_plugin(batch, output):
    batch([line("a", "/v1/responses", input="Hi", max_output_tokens=2)])
    assert rows_of(output)[0]["response"]["body"]["object"] == "response"
