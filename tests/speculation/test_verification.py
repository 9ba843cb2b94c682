"""Whatever is drafted, a request's result is that of an engine without drafts."""

import json
import math

import pytest

from graftwork.api import Drafts, LogitProcessor, Provider, RequestError, hookimpl
from tests.support.checkpoints import EOS_ID
from tests.support.deferred import Deferred
from tests.support.engines import (
    GREEDY,
    assert_at_rest,
    small_engine,
    state,
    wait_until,
    write_reciter,
)
from tests.support.speculation import PINNED, Oracle, count_drafts
from tests.support.telemetry import Scrape

OPTIONS = {"enable_return_hidden_states": True, "max_running_requests": 5, "page_size": 4}
SAMPLED = {"temperature": 0.9, "top_p": 0.9}
KINDS = [
    {},
    SAMPLED,
    {"frequency_penalty": 1.5, "repetition_penalty": 1.3},
    SAMPLED | {"presence_penalty": 1.0, "logit_bias": {65: 4.0}},
    {"min_new_tokens": 9, "logit_bias": {EOS_ID: 100}, "ignore_eos": False},
    SAMPLED | {"regex": "[a-f]{6}-[0-9]{4,9}", "ignore_eos": False},
    {"custom_params": {}},
    SAMPLED | {"max_new_tokens": 3},
    {"stop_token_ids": list(range(0, 256, 12)), "ignore_eos": False},
]


class Counting(LogitProcessor):
    """Its state can't be rolled back: an extra or a missing call changes the output."""

    def process(self, batch):
        for logits, request in zip(batch.logits, batch.requests, strict=True):
            request.state["calls"] = calls = request.state.get("calls", 0) + 1
            if calls == (request.custom_params or {}).get("fail_at"):
                raise RequestError("It was told to fail.")
            logits[(calls + sum(request.output_ids)) % 200 :][:8] += 20
        return batch.logits


class Processors:
    @hookimpl
    def graftwork_logit_processors(self):
        yield Provider("counting", Counting)


def open_with_oracle(path, platform, **options):
    oracle, deferred = Oracle(), Deferred()
    plugins = [oracle, Processors(), deferred]
    options = PINNED | {"speculative_algorithm": "oracle", "device": platform} | options
    engine = small_engine(path, plugins=plugins, **options)
    deferred.counters.reset()
    return engine, oracle, deferred.counters


@pytest.fixture(scope="module")
def plain(tiny_llama):
    with small_engine(tiny_llama, plugins=[Processors()], **OPTIONS) as engine:
        yield engine


@pytest.fixture(scope="module", params=[pytest.param("cpu", marks=pytest.mark.full), "deferred"])
def drafting(request, tiny_llama):
    engine, oracle, counters = open_with_oracle(
        tiny_llama, request.param, enable_metrics=True, **OPTIONS
    )
    with engine:
        yield engine, oracle
        assert_at_rest(engine)
    assert not counters.hidden_syncs
    assert bool(counters.replays) == (request.param == "deferred")


def mixed_batch(engine):
    prompts = [[9] * 9 + [20 + index] * (1 + index) for index in range(len(KINDS))]
    parameters = [GREEDY | {"max_new_tokens": 22, "sampling_seed": 3} | kind for kind in KINDS]
    wanted = {"return_logprob": True, "top_logprobs_num": 2, "return_hidden_states": True}
    wanted["logit_processors"] = [["counting"] if "custom_params" in k else [] for k in KINDS]
    return prompts, engine.generate(input_ids=prompts, sampling_params=parameters, **wanted)


def numbers(value):
    if isinstance(value, list | tuple):
        return [number for item in value for number in numbers(item)]
    return [] if value is None else [value]


def test_a_mixed_batch_is_as_without_drafts(plain, drafting):
    engine, oracle = drafting
    prompts, expected = mixed_batch(plain)
    oracle.texts = [p + result["output_ids"] for p, result in zip(prompts, expected, strict=True)]
    results = mixed_batch(engine)[1]
    for result, wanted in zip(results, expected, strict=True):
        assert (result["output_ids"], result["text"]) == (wanted["output_ids"], wanted["text"])
        meta, wanted_meta = result["meta_info"], wanted["meta_info"]
        assert meta["finish_reason"] == wanted_meta["finish_reason"]
        for key in ("output_token_logprobs", "output_top_logprobs", "hidden_states"):
            assert numbers(meta[key]) == pytest.approx(numbers(wanted_meta[key]), abs=2e-4)
    assert all(min(count_drafts([result])) > 0 for result in results[:7])
    assert not any(key.startswith("spec_") for key in expected[0]["meta_info"])
    average, metrics = state(engine)["avg_spec_accept_length"], engine.observers["prometheus"]
    assert 1 < average <= 5
    wait_until(lambda: Scrape(metrics.render().decode())("spec_accept_length") == average)


def test_a_failure_inside_a_run_ends_only_its_request(plain, drafting):
    engine, oracle = drafting
    counted = {"input_ids": [1], "logit_processors": ["counting"]}
    ids = plain.generate(**counted, sampling_params=GREEDY)["output_ids"]
    oracle.texts = [[1, *ids]]
    with pytest.raises(RequestError, match="told to fail"):
        engine.generate(**counted, sampling_params=GREEDY | {"custom_params": {"fail_at": 5}})
    assert engine.generate(**counted, sampling_params=GREEDY)["output_ids"] == ids


def test_a_faulty_proposer_does_no_lasting_harm(plain, drafting, monkeypatch):
    engine, oracle = drafting
    expected = plain.generate(input_ids=[1], sampling_params=GREEDY)["output_ids"]
    monkeypatch.setattr(oracle, "reply", lambda _: Drafts(counts=[1], token_ids=[10**12]))
    assert engine.generate(input_ids=[1], sampling_params=GREEDY)["output_ids"] == expected
    monkeypatch.setattr(oracle, "reply", lambda _: Drafts(counts=[9], token_ids=[1] * 9))
    with pytest.raises(Exception, match=r"chains of \[9\], where at most \[4\]"):
        engine.generate(input_ids=[1], sampling_params=GREEDY)


class TestInsideOneRun:
    """The model recites, so every draft is right, and one run holds nearly the whole answer."""

    @pytest.fixture(scope="class", params=["cpu", pytest.param("deferred", marks=pytest.mark.full)])
    @classmethod
    def reciter(cls, request, tmp_path_factory):
        chains = [*b"abcdef", EOS_ID, *b"gj"], list(b"</think>{xyz<")
        path = write_reciter(tmp_path_factory.mktemp("reciter"), *chains)
        options = {"speculative_num_steps": 15, "reasoning_parser": "deepseek-r1"}
        engine, oracle, _ = open_with_oracle(path, request.param, **options)
        oracle.period = 1000
        with engine:
            yield engine, oracle

    @pytest.mark.parametrize(
        ("parameters", "text", "count", "matched"),
        [
            ({}, "bcdef", 6, EOS_ID),
            ({"max_new_tokens": 6}, "bcdef", 6, EOS_ID),
            ({"stop": "de"}, "bc", 4, "de"),
            ({"stop": "de", "max_new_tokens": 5}, "bc", 4, "de"),
            ({"stop_token_ids": [ord("e")]}, "bcd", 4, ord("e")),
        ],
    )
    def test_a_stop_wins_over_the_length(self, reciter, parameters, text, count, matched):
        engine, oracle = reciter
        oracle.texts = [[*b"abcdef", EOS_ID, *b"gjjjj"]]
        parameters = {"temperature": 0, "max_new_tokens": 7} | parameters
        result = engine.generate(input_ids=[97], sampling_params=parameters, return_logprob=True)
        meta = result["meta_info"]
        assert meta["finish_reason"] == {"type": "stop", "matched": matched}
        assert (result["text"], result["output_ids"]) == (text, oracle.texts[0][1:][:count])
        assert meta["completion_tokens"] == len(meta["output_token_logprobs"]) == count
        assert meta["spec_verify_ct"] == 1

    @pytest.mark.parametrize("drafted", [b'{"a":1}', b'{{"a":1}'])
    def test_the_grammar_starts_where_thinking_ends(self, reciter, drafted):
        engine, oracle = reciter
        oracle.texts = [[*b"<think>{xyz</think>", *drafted]]
        parameters = {"temperature": 0, "max_new_tokens": 30, "regex": r'\{"a":1\}'}
        result = engine.generate(input_ids=list(b"<think>"), sampling_params=parameters)
        thought, answer = result["text"].split("</think>")
        assert (thought, json.loads(answer)) == ("{xyz", {"a": 1})
        assert result["meta_info"]["spec_accept_length"] > len("/think>{")


@pytest.mark.parametrize(
    ("option", "value", "platform", "rate"),
    [
        ("single", 1, "cpu", 0.25),
        ("single", 0.2, "cpu", 1),
        ("acc", 0.5, "cpu", 0.5),
        pytest.param("acc", 0.5, "deferred", 0.5, marks=pytest.mark.full),
    ],
)
def test_thresholds_accept_more(tmp_path, option, value, platform, rate):
    """Four tokens are equally likely. Even then, what a mask forbids is never taken."""
    options = {f"speculative_accept_threshold_{option}": value, "speculative_num_steps": 1}
    engine, oracle, _ = open_with_oracle(write_reciter(tmp_path), platform, **options)
    oracle.reply = lambda asked: Drafts(counts=[1] * len(asked), token_ids=[97] * len(asked))
    even = GREEDY | {"temperature": 1e6, "logit_bias": dict.fromkeys(b"abcd", 1e9)}
    parameters = [even | {"max_new_tokens": 40, "sampling_seed": seed} for seed in range(12)]
    with engine:
        results = engine.generate(input_ids=[[1]] * 12, sampling_params=parameters)
        no_a = {"min_new_tokens": 8, "stop_token_ids": [97], "ignore_eos": False}
        held = engine.generate(input_ids=[1], sampling_params=even | no_a)
    accepted, rejected = count_drafts(results)
    assert math.isclose(accepted / (accepted + rejected), rate, abs_tol=0.08)
    assert 97 not in held["output_ids"]


def test_wrong_drafts_soon_stop_and_leave_overlap_on(tiny_llama):
    engine, oracle, counters = open_with_oracle(tiny_llama, "deferred", speculative_adaptive=True)
    oracle.reply = lambda _: Drafts(counts=[1], token_ids=[271])
    with engine:
        parameters = GREEDY | {"max_new_tokens": 60}
        meta = engine.generate(input_ids=[1], sampling_params=parameters)["meta_info"]
    assert 0 < meta["spec_verify_ct"] < 20
    assert counters.overlapped_replays > 30
