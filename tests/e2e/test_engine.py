"""The shapes of `Engine`'s calls and results, and its other methods."""

import asyncio
import gc
import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from graftwork.api import RequestError
from graftwork.frontend.intake import common
from tests.support.checkpoints import BOS_ID, EOS_ID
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
from tests.support.reference import TOLERANCE

TEXTS = ["One", "Two or three", "Four"]
SAMPLED = {"max_new_tokens": 8, "ignore_eos": True}


@pytest.fixture(scope="module")
def shared(tiny_llama):
    with small_engine(tiny_llama, page_size=4, schedule_conservativeness=0, **ROOMY) as engine:
        yield engine


@pytest.fixture
def engine(shared):
    yield shared
    assert_at_rest(shared)


def ids_of(text):
    return [BOS_ID, *text.encode()]


def outputs(results):
    return [result["output_ids"] for result in results]


def names(results):
    return [result["meta_info"]["id"] for result in results]


def test_a_result(engine, reference):
    result = engine.generate("Hi", GREEDY)
    reference.assert_matches(ids_of("Hi"), result)
    assert list(result) == ["text", "output_ids", "meta_info"]
    assert result["text"] == engine.tokenizer.decode(result["output_ids"])
    meta = result["meta_info"]
    assert re.fullmatch("[0-9a-f]{32}", meta.pop("id"))
    assert meta.pop("e2e_latency") > 0
    assert meta == {
        "finish_reason": {"type": "length", "length": 8, "ignored_stop": None},
        "prompt_tokens": 3,
        "completion_tokens": 8,
        "reasoning_tokens": 0,
        "cached_tokens": 0,
        "weight_version": "default",
        "num_retractions": 0,
        "total_retractions": 0,
        "dp_rank": None,
    }


@pytest.mark.parametrize("form", [list, tuple, np.array, torch.tensor])
def test_ids_in_any_container_equal_their_text(engine, form):
    expected = outputs(engine.generate(["ab", "cd"], GREEDY))
    rows = [ids_of("ab"), ids_of("cd")]
    assert engine.generate(None, GREEDY, form(rows[0]))["output_ids"] == expected[0]
    assert outputs(engine.generate(None, GREEDY, form(rows))) == expected
    assert outputs(engine.generate(None, GREEDY, [form(row) for row in rows])) == expected


def test_numpy_numbers_are_numbers(engine):
    params = GREEDY | {
        "max_new_tokens": np.int64(2),
        "temperature": np.float32(0),
        "logit_bias": {np.int64(9): np.float32(100)},
        "stop_token_ids": np.array([3]),
    }
    result = engine.generate(input_ids=list(np.array(PROMPT)), sampling_params=params)
    assert result["output_ids"] == [9, 9]


def test_a_batch_keeps_its_order_and_takes_one_value_or_one_each(engine, reference):
    lengths = [9, 1, 4]
    results = engine.generate(
        TEXTS,
        [GREEDY | {"max_new_tokens": length} for length in lengths],
        return_logprob=[True, False, True],
        top_logprobs_num=2,
    )
    assert list(map(len, outputs(results))) == lengths
    assert ["output_top_logprobs" in r["meta_info"] for r in results] == [True, False, True]
    for text, result in zip(TEXTS, results, strict=True):
        reference.assert_matches(ids_of(text), result)
    assert isinstance(engine.generate(["One"], GREEDY), list)


def test_samples_are_flat_distinct_and_repeatable(engine):
    params = SAMPLED | {"n": 3, "sampling_seed": 5}
    results = engine.generate(TEXTS[:2], params)
    assert [r["meta_info"]["prompt_tokens"] for r in results] == [4] * 3 + [13] * 3
    assert len(set(names(results))) == len(set(map(tuple, outputs(results)))) == 6
    assert outputs(engine.generate(TEXTS[1], params)) == outputs(results[3:])


@pytest.mark.parametrize(
    ("prompt", "n", "rid", "expected"),
    [
        (["a", "b"], 1, "r", ["r_0", "r_1"]),
        (["a", "b"], 1, ["x", "y"], ["x", "y"]),
        ("a", 2, "r", ["r_0", "r_1"]),
        (["a", "b"], 2, ["x", "y"], ["x_0", "x_1", "y_0", "y_1"]),
    ],
)
def test_request_names(engine, prompt, n, rid, expected):
    assert names(engine.generate(prompt, GREEDY | {"n": n}, rid=rid)) == expected


def test_a_name_is_refused_only_while_it_is_live(engine):
    stream = engine.generate("a", ENDLESS, rid="mine", stream=True)
    for call in ({"prompt": "b", "rid": "mine"}, {"prompt": ["a", "b"], "rid": ["x", "x"]}):
        with pytest.raises(RequestError, match="rid is in use"):
            engine.generate(**call)
    assert next(stream)["meta_info"]["finish_reason"] is None
    stream.close()
    assert engine.generate("b", GREEDY, rid="mine")["meta_info"]["id"] == "mine"


def test_defaults_and_nulls(engine):
    nulls = dict.fromkeys(["temperature", "top_k", "stop", "n", "regex", "logit_bias"])
    result = engine.generate("a", nulls | {"ignore_eos": True}, lora_path=None, image_data=[])
    assert result["meta_info"]["completion_tokens"] == 128


def test_streams_are_cumulative_or_deltas(engine):
    call = {"prompt": "Hi", "sampling_params": GREEDY | {"max_new_tokens": 40}}
    call |= {"return_logprob": True, "logprob_start_len": 0}
    whole = engine.generate(**call)
    *early, last = engine.generate(**call, stream=True)
    assert (last["text"], last["output_ids"]) == (whole["text"], whole["output_ids"])
    for chunk in early:
        meta = chunk["meta_info"]
        assert whole["text"].startswith(chunk["text"])
        assert chunk["output_ids"] == whole["output_ids"][: meta["completion_tokens"]]
        assert len(meta["output_token_logprobs"]) == meta["completion_tokens"]
        assert meta["finish_reason"] is None
        assert "e2e_latency" not in meta
        assert "index" not in chunk

    deltas = list(engine.generate(**call, stream=True, incremental=True))
    assert "".join(delta["text"] for delta in deltas) == whole["text"]
    assert [id_ for ids in outputs(deltas) for id_ in ids] == whole["output_ids"]
    assert deltas[-1]["meta_info"]["completion_tokens"] == 40
    for key in ("input_token_logprobs", "output_token_logprobs"):
        joined = [entry[1] for delta in deltas for entry in delta["meta_info"][key]]
        assert joined == [entry[1] for entry in whole["meta_info"][key]]


def test_chunks_of_a_batch_carry_an_index(engine):
    last = {chunk["index"]: chunk for chunk in engine.generate(TEXTS, GREEDY, stream=True)}
    assert outputs(last[index] for index in range(3)) == outputs(engine.generate(TEXTS, GREEDY))


def test_stream_interval_spaces_the_chunks(engine):
    stream = engine.generate("a", ENDLESS | {"stream_interval": 7}, stream=True)
    counts = [next(stream)["meta_info"]["completion_tokens"] for _ in range(4)]
    stream.close()
    assert len(set(counts)) == 4
    assert len({count % 7 for count in counts}) == 1


def test_the_async_form_gives_the_same(engine):
    async def main():
        singles = await asyncio.gather(*(engine.async_generate(text, GREEDY) for text in TEXTS))
        batch = await engine.async_generate(TEXTS, GREEDY)
        stream = await engine.async_generate(TEXTS, GREEDY, stream=True)
        last = {chunk["index"]: chunk async for chunk in stream}
        with pytest.raises(RequestError, match="Item 1"):
            await engine.async_generate(input_ids=[[1], [-1]], stream=True)
        return outputs(singles), outputs(batch), outputs(last[index] for index in range(3))

    assert asyncio.run(main()) == (outputs(engine.generate(TEXTS, GREEDY)),) * 3


def test_sync_calls_inside_a_loop_and_async_calls_from_successive_loops(engine):
    async def cell():
        result = await engine.async_generate(input_ids=PROMPT, sampling_params=GREEDY)
        return result["output_ids"], plain_request(engine)

    assert asyncio.run(cell()) == asyncio.run(cell()) == (plain_request(engine),) * 2


def test_threads_share_an_engine(engine):
    with ThreadPoolExecutor(6) as pool:
        results = pool.map(lambda text: engine.generate(text, GREEDY), TEXTS * 4)
    assert outputs(results) == outputs(engine.generate(TEXTS, GREEDY)) * 4


def test_every_kind_of_logprob(engine, reference):
    prompt, chosen = ids_of("Score this"), [3, 200, 3]
    result = engine.generate(None, GREEDY, prompt, None, None, None, True, 4, 2, chosen)
    reference.assert_matches(prompt, result)
    meta = result["meta_info"]
    assert meta["input_token_logprobs"][0] == (None, prompt[4], None)
    assert meta["input_top_logprobs"][0] is meta["input_token_ids_logprobs"][0] is None
    rows = meta["input_token_ids_logprobs"][1:] + meta["output_token_ids_logprobs"]
    assert [[entry[1] for entry in row] for row in rows] == [chosen] * (len(prompt) - 5 + 8)
    expected = reference.logits(prompt + result["output_ids"][:-1]).log_softmax(-1)[4:, chosen]
    found = torch.tensor([[entry[0] for entry in row] for row in rows])
    torch.testing.assert_close(found, expected, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize(("start", "listed"), [(None, 0), (-1, 0), (0, 4), (2, 2), (3, 1), (4, 0)])
def test_where_input_logprobs_start(engine, start, listed):
    call = {"return_logprob": True, "logprob_start_len": start}
    meta = engine.generate(None, GREEDY, PROMPT, **call)["meta_info"]
    assert [entry[1] for entry in meta["input_token_logprobs"]] == PROMPT[4 - listed :]


def test_text_in_logprobs(engine):
    call = {"return_logprob": True, "logprob_start_len": 0, "return_text_in_logprobs": True}
    meta = engine.generate("Hi", GREEDY, **call)["meta_info"]
    assert [entry[2] for entry in meta["input_token_logprobs"]] == ["<s>", "H", "i"]


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}])
def test_each_filter_reaches_the_sampler(engine, narrow):
    assert engine.generate(None, SAMPLED | narrow, PROMPT)["output_ids"] == plain_request(engine)


def test_special_tokens_can_be_shown(engine):
    params = GREEDY | {"max_new_tokens": 2, "logit_bias": {EOS_ID: 100}}
    result = engine.generate("a", params)
    assert result["text"] == ""
    assert result["meta_info"]["finish_reason"]["ignored_stop"] == {"position": 0}
    assert engine.generate("a", params | {"skip_special_tokens": False})["text"] == "</s></s>"


def test_the_cache_is_partitioned_and_flushed_only_when_idle(engine):
    def cached(**keys):
        return engine.generate("x" * 21, GREEDY, **keys)["meta_info"]["cached_tokens"]

    assert [cached(), cached()] == [0, 20]
    assert [cached(cache_salt="a"), cached(extra_key="a"), cached(cache_salt="a")] == [0, 0, 20]
    stream = engine.generate("a", ENDLESS, stream=True)
    assert not engine.flush_cache().success
    assert cached() == 20
    stream.close()
    assert engine.flush_cache().success
    assert state(engine)["num_cached_pages"] == cached() == 0


def test_a_flush_succeeds_right_after_a_stop_string(engine):
    engine.generate("a", ENDLESS | {"logit_bias": {ord("z"): 100}, "stop": "zz"})
    assert engine.flush_cache().success


def test_server_info(engine, tiny_llama):
    info = engine.get_server_info()
    assert json.loads(json.dumps(info, allow_nan=False)) == info
    expected = {
        "model_path": tiny_llama,
        "tokenizer_path": tiny_llama,
        "served_model_name": tiny_llama,
        "dtype": "float32",
        "page_size": 4,
        "status": "ready",
        "max_total_num_tokens": 60000,
        "max_req_input_len": 59999,
    }
    assert {key: info[key] for key in expected} == expected
    assert info["version"][0].isdigit()
    assert {"last_gen_throughput", "memory_usage"} < set(info["internal_states"][0])


def test_an_abort_returns_the_output_so_far_and_spares_others(engine):
    pair = engine.generate(["a", "b"], ENDLESS, rid="job", stream=True)
    other = engine.generate("c", ENDLESS, rid="job2", stream=True)
    next(pair), next(other)
    engine.abort_request("unknown")
    engine.abort_request("job")
    last = {chunk["index"]: chunk for chunk in pair}
    assert [chunk["meta_info"]["finish_reason"]["type"] for chunk in last.values()] == ["abort"] * 2
    assert all(outputs(last.values()))
    assert state(engine)["num_running_reqs"] == 1
    engine.abort_request(abort_all=True)
    assert list(other)[-1]["meta_info"]["finish_reason"]["type"] == "abort"


def test_a_dropped_stream_ends_its_request(engine):
    for _ in engine.generate("a", ENDLESS, stream=True):
        break
    gc.collect()
    assert state(engine)["num_running_reqs"] == 0


@pytest.mark.parametrize("prompt", ["a", TEXTS])
def test_a_cancelled_task_ends_its_requests(engine, prompt):
    async def main():
        for delay in (0, 0.05):
            task = asyncio.create_task(engine.async_generate(prompt, ENDLESS))
            await asyncio.sleep(delay)
            task.cancel()
            await asyncio.wait([task])

    asyncio.run(main())
    now = state(engine)
    assert now["num_running_reqs"] + now["num_waiting_reqs"] == 0


class TestABatchSentInPortions:
    @pytest.fixture(autouse=True)
    def _small_portions(self, monkeypatch):
        monkeypatch.setattr(common, "PORTION_TOKENS", 1)

    def test_gives_the_same_results(self, engine):
        params = SAMPLED | {"n": 2, "sampling_seed": 1}
        alone = [ids for text in TEXTS for ids in outputs(engine.generate(text, params))]
        assert outputs(engine.generate(TEXTS, params)) == alone

    def test_starts_before_its_end_is_read(self, engine):
        class Late:
            def tolist(self):
                wait_until(lambda: state(engine)["num_steps"] > steps)
                return PROMPT

        steps = state(engine)["num_steps"]
        results = engine.generate(None, GREEDY, [PROMPT, PROMPT, Late()])
        assert outputs(results) == [plain_request(engine)] * 3

    def test_leaves_nothing_running_if_a_late_item_is_invalid(self, engine):
        with pytest.raises(RequestError, match="Item 3"):
            engine.generate(None, ENDLESS, [PROMPT] * 3 + [[-1]])
        with pytest.raises(RequestError, match="rid is in use"):
            engine.generate(None, ENDLESS, [PROMPT] * 3, rid=["x", "y", "x"])
        assert engine.flush_cache().success
