"""Whatever goes wrong with one half, both end soon, say why, and give back their pages."""

import os
import signal

import psutil
import pytest

from graftwork import Engine
from graftwork.api import EngineError, OverloadedError, RequestError
from tests.support.checkpoints import write_checkpoint
from tests.support.disaggregation import DECODE, PREFILL, Pair, open_pair, total, wait_for_rest
from tests.support.engines import GREEDY, small_engine, wait_until
from tests.support.parity import check_greedy
from tests.support.reference import Reference

PROMPT = list(range(10, 70))
CALL = {"input_ids": PROMPT, "sampling_params": GREEDY}
ROLES = ["prefill", "decode"]


@pytest.fixture(scope="module")
def shared(tiny_llama):
    options = {"skip_tokenizer_init": False, "enable_return_hidden_states": True}
    with open_pair(tiny_llama, "deferred", {}, {"max_total_tokens": 256}, **options) as pair:
        yield pair


@pytest.fixture
def pair(shared, reference):
    yield shared
    shared.assert_at_rest()
    check_greedy(shared, reference, [PROMPT], 2)


def finish(future):
    return future.result(20)["meta_info"]["finish_reason"]


def wait_for_halves(engine, count=1):
    wait_until(lambda: total(engine, "num_open_transfers") == count)


@pytest.mark.parametrize("role", ROLES)
def test_a_half_that_waits_holds_no_page_and_stalls_nobody(pair, reference, role):
    first, second = (pair.prefill, pair.decode)[:: 1 if role == "prefill" else -1]
    call = CALL | pair.meeting()
    early = pair.threads.submit(first.generate, **call)
    wait_for_halves(first)
    assert total(first, "num_used_pages") == 0
    check_greedy(pair, reference, [PROMPT[::-1]], 4)
    late = second.generate(**call)
    reference.assert_matches(PROMPT, late if role == "prefill" else early.result(20))
    assert finish(early)["type"] == "length"


@pytest.mark.parametrize("role", ROLES)
def test_an_abort_before_the_other_half_comes_is_remembered(pair, role):
    first, second = (pair.prefill, pair.decode)[:: 1 if role == "prefill" else -1]
    call = CALL | pair.meeting()
    stream = first.generate(**call, stream=True)
    wait_for_halves(first)
    stream.close()
    wait_for_rest(first)
    ending = finish(pair.threads.submit(second.generate, **call))
    assert ending["type"] == "abort"
    assert f"on the {role} server" in ending["message"]


@pytest.mark.parametrize("role", ROLES)
def test_an_abort_of_paired_halves_ends_both(pair, role):
    pair.prefill.pause_generation("in_place")
    halves = pair.start(**CALL, rid="a")
    for engine in (pair.prefill, pair.decode):
        wait_for_halves(engine)
    getattr(pair, role).abort_request("a")
    assert [finish(half)["type"] for half in halves] == ["abort", "abort"]
    pair.prefill.continue_generation()


@pytest.mark.full
def test_aborts_at_any_moment_harm_no_neighbour(pair, reference):
    for round_ in range(12):
        prompts = [[round_, index, *PROMPT] for index in range(4)]
        calls = [{"input_ids": p, "rid": f"{round_} {p[1]}"} for p in prompts]
        started = [pair.start(**call, sampling_params=GREEDY) for call in calls]
        for _ in range(round_ * 2):
            total(pair.prefill, "num_steps")  # Each lets the loop go round once.
        pair.prefill.abort_request(calls[0]["rid"])
        pair.decode.abort_request(calls[1]["rid"])
        for prompt, (prefill, decode) in zip(prompts, started, strict=True):
            finish(prefill)
            if finish(decode)["type"] == "length" or prompt[1] > 1:
                assert len(decode.result()["output_ids"]) == 8
                reference.assert_matches(prompt, decode.result())


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"sampling_params": {"max_new_tokens": 300, "n": 2}}, "the KV pool holds 256"),
        pytest.param({"sampling_params": {"regex": "(a"}}, "regex|grammar", marks=pytest.mark.full),
    ],
)
def test_a_refusal_by_the_decode_engine_alone_reaches_both(pair, keywords, message):
    for half in pair.start(**CALL | keywords):
        with pytest.raises(RequestError, match=message):
            half.result(20)


def test_a_refusal_by_the_prefill_engine_alone_reaches_both(tiny_llama):
    prefill = {"max_running_requests": 1, "max_queued_requests": 1, "enable_memory_saver": True}
    with open_pair(tiny_llama, prefill=prefill) as pair:
        for half in pair.start(input_ids=[PROMPT] * 3):
            with pytest.raises(OverloadedError, match="queue is full"):
                half.result(20)
        pair.assert_at_rest()
        pair.prefill.release_memory_occupation(["kv_cache"])
        for half in pair.start(**CALL):
            with pytest.raises(OverloadedError, match="is released"):
                half.result(20)
        pair.prefill.resume_memory_occupation(["kv_cache"])
        check_greedy(pair, Reference(tiny_llama), [PROMPT], 4)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"bootstrap_room": None}, "has no bootstrap_room.*graftwork proxy"),
        ({"bootstrap_room": -1}, "bootstrap_room is invalid"),
        ({"bootstrap_room": [1, 2]}, "bootstrap_room has 2 items for 1 prompts and n=1"),
        ({"bootstrap_port": 65536}, "bootstrap_port is invalid"),
        ({"bootstrap_host": "127.0.0.1;127.0.0.1"}, "bootstrap_host is invalid"),
        ({"return_hidden_states": True}, "return_hidden_states can't be used"),
    ],
)
def test_bad_fields_are_refused_by_both(pair, keywords, message):
    for half in pair.start(**CALL | keywords):
        with pytest.raises(RequestError, match=message):
            half.result(20)


@pytest.mark.parametrize(
    ("keywords", "named"),
    [
        ({"input_ids": PROMPT[::-1]}, "the prompt: 60 tokens"),
        ({"return_logprob": True, "logprob_start_len": 0}, "the input logprobs"),
    ],
)
def test_halves_of_different_requests_are_not_joined(pair, keywords, named):
    call = CALL | pair.meeting()
    halves = [
        pair.threads.submit(pair.prefill.generate, **call),
        pair.threads.submit(pair.decode.generate, **call | keywords),
    ]
    for half in halves:
        with pytest.raises(EngineError, match=f"disagree on {named}"):
            half.result(20)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"page_size": 8}, "page_size: 4 for prefill, 8 for decode"),
        ({"dtype": "bfloat16"}, "dtype: torch.float32 for prefill, torch.bfloat16 for decode"),
        ({"layers": 3}, "num_hidden_layers: 2 for prefill, 3 for decode"),
    ],
)
def test_engines_that_disagree_say_on_what(pair, tiny_llama, tmp_path, options, named):
    if "layers" in options:
        tiny_llama, options = write_checkpoint(tmp_path, num_hidden_layers=3), {}
    with small_engine(tiny_llama, **DECODE | {"page_size": 4} | options) as decode:
        for half in Pair(pair.prefill, decode, pair.threads).start(**CALL, bootstrap_room=1):
            with pytest.raises(EngineError, match=named):
                half.result(20)
        wait_for_rest(decode)


@pytest.mark.full
def test_kv_from_other_weights_is_never_used(tiny_llama, tmp_path):
    newer = write_checkpoint(tmp_path, seed=1)
    with open_pair(tiny_llama) as pair:
        [decode] = pair.deliver([PROMPT], GREEDY)
        pair.decode.update_weights_from_disk(newer, weight_version="2")
        pair.decode.continue_generation()
        Reference(newer).assert_matches(PROMPT, decode.result(20))
        with pytest.raises(EngineError, match="weight_version: 'default' for prefill, '2' for"):
            pair.generate(**CALL)
        pair.prefill.update_weights_from_disk(newer, weight_version="2")
        check_greedy(pair, Reference(newer), [PROMPT[::-1]], 4)


def test_timeouts(tiny_llama, reference):
    with open_pair(tiny_llama, disaggregation_timeout=0.3) as pair:
        alone = [
            pair.threads.submit(engine.generate, **CALL, **pair.meeting())
            for engine in (pair.prefill, pair.decode)
        ]
        for half, message in zip(alone, ("No decode server asked", "got no request"), strict=True):
            with pytest.raises(EngineError, match=f"{message}.*disaggregation_timeout"):
                half.result(20)
        pair.prefill.pause_generation("in_place")
        for half in pair.start(**CALL):
            with pytest.raises(EngineError, match="disaggregation_timeout"):
                half.result(20)


def test_a_prompt_that_the_buffer_cannot_hold_is_refused(tmp_path):
    path = write_checkpoint(tmp_path, head_dim=128)
    with open_pair(path, decode={"disaggregation_buffer_mb": 1}) as pair:
        for half in pair.start(input_ids=[5] * 300, sampling_params=GREEDY):
            with pytest.raises(RequestError, match="raise disaggregation_buffer_mb"):
                half.result(20)
        check_greedy(pair, Reference(path), [[index] * 250 for index in range(3)], 2)


@pytest.mark.full
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("role", ROLES)
def test_an_engine_that_dies_or_freezes_fails_only_its_own_requests(
    pair, tiny_llama, reference, role, fate
):
    options = {"max_total_tokens": 256, "page_size": 4, "device": "cpu", "dtype": "float32"}
    before = set(psutil.Process().children())
    with Engine(model_path=tiny_llama, **options, **PREFILL if role == "prefill" else DECODE) as e:
        [loop] = set(psutil.Process().children()) - before
        engines = (e, pair.decode) if role == "prefill" else (pair.prefill, e)
        doomed = Pair(*engines, pair.threads)
        check_greedy(doomed, reference, [PROMPT], 2, bootstrap_room=2)
        doomed.prefill.pause_generation("in_place")
        survivor = doomed.start(**CALL, bootstrap_room=3)[role == "prefill"]
        for engine in engines:
            wait_for_halves(engine)
        doomed.catch_up()
        os.kill(loop.pid, fate)
        try:
            with pytest.raises(EngineError, match=f"connection to the {role} server.* was lost"):
                survivor.result(60)
        finally:
            if fate == signal.SIGSTOP:
                loop.kill()
    pair.prefill.continue_generation()
