"""The options that `Engine` starts with."""

import gc
import logging
import shutil
import threading

import pytest
import torch

from graftwork import Engine, ServerArgs
from graftwork.api import ConfigurationError, EngineError, Provider, RequestError, hookimpl
from graftwork.frontend import streams
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import (
    ENDLESS,
    GREEDY,
    PROMPT,
    ROOMY,
    assert_at_rest,
    plain_request,
    small_engine,
    state,
    wait_until,
)


class LocalPlugin:
    @hookimpl
    def graftwork_loaders(self):
        yield Provider("local", object)


def started_since(threads):
    return {thread for thread in threading.enumerate() if "graftwork" in thread.name} - threads


def test_server_args_are_checked_attributes_that_keywords_override(tiny_llama):
    args = ServerArgs(model=tiny_llama, device="cpu", in_process=True, page_size=2)
    assert (args.model_path, args.stream_interval, args.tokenizer_mode) == (tiny_llama, 1, "auto")
    args.context_length = 100
    with pytest.raises(ConfigurationError, match="Did you mean page_size"):
        args.pagesize = 1
    with Engine(server_args=args, page_size=8, max_total_tokens=100) as engine:
        info = engine.get_server_info()
    assert (info["context_length"], info["page_size"], info["log_level"]) == (100, 8, "info")
    assert (info["max_total_num_tokens"], args.page_size) == (96, 2)


def test_paths_may_be_path_objects_with_any_characters(tiny_llama, tmp_path):
    path = shutil.copytree(tiny_llama, tmp_path / "my {model} 100% é [v2]")
    with Engine(model_path=path, tokenizer_path=path, device="cpu", in_process=True) as engine:
        assert engine.get_server_info()["model_path"] == str(path)
        assert_at_rest(engine)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_path": None}, "Give model_path"),
        ({"max_total_token": 5}, "Did you mean max_total_tokens"),
        ({"dtype": "int3"}, "dtype"),
        ({"context_length": 513}, "limit of 512"),
        ({"preferred_sampling_params": '{"top_p": 2}'}, "top_p"),
        ({"preferred_sampling_params": "{"}, "preferred_sampling_params"),
        ({"preferred_sampling_params": {"stop_token_ids": [999]}}, "stop_token_ids"),
        ({"json_model_override_args": "[]"}, "JSON object"),
        ({"tokenizer_mode": "slow"}, "only a fast tokenizer"),
        ({"chat_template": "vicuna"}, "chatml"),
        ({"server_args": {}}, "must be a ServerArgs"),
        ({"in_process": False, "plugins": [LocalPlugin()]}, "in_process=True"),
    ],
)
def test_a_refused_start_names_the_cause_and_leaves_nothing(tiny_llama, options, message):
    threads = set(threading.enumerate())
    with pytest.raises(ConfigurationError, match=message):
        Engine(**{"model_path": tiny_llama, "device": "cpu", "in_process": True} | options)
    wait_until(lambda: not started_since(threads))


def test_without_a_tokenizer(tmp_path):
    path = write_checkpoint(tmp_path, tokenizer=False)
    with pytest.raises(ConfigurationError, match="skip_tokenizer_init"):
        small_engine(path)
    with small_engine(path, skip_tokenizer_init=True) as engine:
        assert engine.tokenizer is None
        *_, last = engine.generate(None, GREEDY, PROMPT, stream=True)
        assert list(last) == ["output_ids", "meta_info"]
        assert last["output_ids"] == plain_request(engine)
        ended = engine.generate(None, {"logit_bias": {257: 100}}, PROMPT)
        assert ended["meta_info"]["finish_reason"] == {"type": "stop", "matched": 257}
        for call in (
            {"prompt": "text"},
            {"input_ids": PROMPT, "sampling_params": {"stop": "x"}},
            {"input_ids": PROMPT, "sampling_params": {"stop_regex": "x"}},
            {"input_ids": PROMPT, "return_text_in_logprobs": True},
        ):
            with pytest.raises(RequestError, match="skip_tokenizer_init"):
                engine.generate(**call)
        assert_at_rest(engine)


def test_preferred_parameters_and_streaming_defaults(tiny_llama):
    preferred = '{"max_new_tokens": 5, "temperature": 0, "ignore_eos": true}'
    options = {"incremental_streaming_output": True, "stream_interval": 4}
    with small_engine(tiny_llama, preferred_sampling_params=preferred, **options) as engine:
        expected = plain_request(engine)
        assert engine.generate(input_ids=PROMPT)["output_ids"] == expected[:5]
        chunks = list(engine.generate(None, {"max_new_tokens": 8}, PROMPT, stream=True))
        assert [id_ for chunk in chunks for id_ in chunk["output_ids"]] == expected
        assert len(chunks) <= 3


def test_auto_truncation_cuts_the_output_first_and_says_so(tiny_llama, caplog):
    options = {"allow_auto_truncate": True, "context_length": 32, "log_level": "warning"}
    with small_engine(tiny_llama, **options) as engine:
        metas = [r["meta_info"] for r in engine.generate(None, GREEDY, [[1] * 28, [1] * 50])]
        assert [(m["prompt_tokens"], m["completion_tokens"]) for m in metas] == [(28, 3), (30, 1)]
        assert caplog.text.count("cut to fit") == 2
        assert_at_rest(engine)


def test_random_seed_repeats_a_run(tiny_llama):
    def run(seed):
        with small_engine(tiny_llama, random_seed=seed, skip_tokenizer_init=True) as engine:
            return engine.generate(None, GREEDY | {"temperature": 1}, PROMPT)["output_ids"]

    assert run(0) == run(0) != run(1)


@pytest.mark.parametrize(("low_first", "order"), [(False, [2, 3, 0, 1]), (True, [0, 3, 2, 1])])
def test_priorities_order_the_queue(tiny_llama, low_first, order):
    options = {"enable_priority_scheduling": True, "schedule_low_priority_values_first": low_first}
    with small_engine(tiny_llama, max_running_requests=1, **options) as engine:
        chunks = engine.generate(None, GREEDY, [PROMPT] * 4, priority=[-1, None, 5, 2], stream=True)
        assert list(dict.fromkeys(chunk["index"] for chunk in chunks)) == order
        assert_at_rest(engine)


@pytest.mark.parametrize("threshold", [None, pytest.param(2, marks=pytest.mark.full)])
def test_only_a_priority_past_the_threshold_preempts(tiny_llama, threshold):
    options = {"enable_priority_scheduling": True, "max_running_requests": 1}
    options["priority_scheduling_preemption_threshold"], edge = threshold, threshold or 10
    with small_engine(tiny_llama, **options, **ROOMY) as engine:
        slow = engine.generate("a", ENDLESS, priority=0, rid="slow", stream=True)
        next(slow)
        patient = engine.generate("b", GREEDY, priority=edge, stream=True)
        steps = state(engine)["num_steps"]
        wait_until(lambda: state(engine)["num_steps"] > steps + 3)
        assert (state(engine)["num_waiting_reqs"], state(engine)["num_retractions"]) == (1, 0)
        assert len(engine.generate("c", GREEDY, priority=edge + 1)["output_ids"]) == 8
        assert len(list(patient)[-1]["output_ids"]) == 8
        engine.abort_request("slow")
        assert list(slow)[-1]["meta_info"]["num_retractions"] == 1
        assert_at_rest(engine)


def test_a_queued_request_can_be_aborted(tiny_llama):
    with small_engine(tiny_llama, max_running_requests=1, **ROOMY) as engine:
        running = engine.generate("a", ENDLESS, stream=True)
        call = {"return_logprob": True, "logprob_start_len": 0}
        queued = engine.generate("b", GREEDY, rid="queued", stream=True, **call)
        engine.abort_request("queued")
        (result,) = queued
        assert (result["text"], result["meta_info"]["finish_reason"]["type"]) == ("", "abort")
        running.close()
        assert_at_rest(engine)


@pytest.mark.parametrize("shown", [True, None])
def test_progress_bars(tiny_llama, capsys, monkeypatch, shown):
    monkeypatch.setattr(streams, "BAR_DELAY_SECONDS", 0)
    with small_engine(tiny_llama, show_progress=shown) as engine:
        engine.generate(["a", "b", "c"], GREEDY)
    out, err = capsys.readouterr()
    assert out == ""
    assert ("Loading weights: 100%" in err, "3/3" in err, bool(err)) == (bool(shown),) * 3


def test_shutdown_ends_live_requests_and_refuses_new_ones(tiny_llama):
    with small_engine(tiny_llama, **ROOMY) as engine:
        stream = engine.generate("a", ENDLESS, stream=True)
        assert engine.is_alive
    engine.shutdown()
    assert not engine.is_alive
    for use in (lambda: list(stream), lambda: engine.generate("a"), engine.flush_cache):
        with pytest.raises(EngineError, match="shut down"):
            use()


def test_an_engine_lives_as_long_as_it_or_a_stream_is_held(tiny_llama):
    threads = set(threading.enumerate())
    stream = small_engine(tiny_llama).generate("a", GREEDY, stream=True)
    gc.collect()
    assert len(list(stream)[-1]["output_ids"]) == 8
    del stream
    wait_until(lambda: not started_since(threads))


def test_a_thread_leaves_the_callers_state_alone(tiny_llama):
    def snapshot():
        flags = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        handlers = list(logging.getLogger().handlers)
        return torch.get_rng_state().tolist(), flags, torch.get_default_dtype(), handlers

    before = snapshot()
    with small_engine(tiny_llama, load_format="dummy", dtype="bfloat16") as engine:
        engine.generate("a", {"max_new_tokens": 4})
        assert snapshot() == before
