"""Prompts that come as vectors, against transformers in float32."""

import asyncio

import pytest
import torch

from graftwork.api import RequestError
from tests.support.engines import ENDLESS, GREEDY, PROMPT, assert_at_rest, small_engine
from tests.support.input_embeds import check_embeds, vectors_for
from tests.support.parity import check_greedy, open_engine
from tests.support.ranks import open_ranks
from tests.support.reference import Reference

full = pytest.mark.full


@pytest.fixture(scope="module")
def reference(tiny_llama):
    return Reference(tiny_llama)


@pytest.fixture(scope="module")
def engine(tiny_llama):
    with small_engine(tiny_llama, dtype="float32") as engine:
        yield engine


@pytest.mark.parametrize(
    ("name", "platform"),
    [
        ("llama", "deferred"),
        ("gemma2", "cpu"),
        *(pytest.param(name, "cpu", marks=full) for name in ("gpt2", "granite", "qwen3_next")),
    ],
)
def test_chunked_beside_a_running_request(variant, name, platform):
    reference = Reference(variant(name))
    prompts = [vectors_for(reference, length, seed=length) for length in (1, 19, 8)]
    with open_engine(variant(name), platform, chunked_prefill_size=7, page_size=4) as (engine, _):
        beside = engine.generate(None, ENDLESS | {"max_new_tokens": 40}, PROMPT, stream=True)
        check_embeds(engine, reference, prompts)
        *_, last = beside
        reference.assert_matches(PROMPT, last)
        check_greedy(engine, reference, [[0] * 19], 3)


def test_only_the_same_vectors_share_a_prefix_and_retraction_keeps_them(tiny_llama, reference):
    prompts = [vectors_for(reference, 13, seed) for seed in range(3)]
    tight = {"max_total_tokens": 56, "page_size": 4, "schedule_conservativeness": 0}
    with open_engine(tiny_llama, "cpu", **tight) as (engine, _):
        found = [check_embeds(engine, reference, [prompts[i]])[0] for i in (0, 1, 1)]
        assert [meta["cached_tokens"] for meta in found] == [0, 0, 12]
        assert any(m["num_retractions"] for m in check_embeds(engine, reference, prompts, 20))


@full
def test_over_ranks(tiny_llama, reference):
    with open_ranks(tiny_llama, pp_size=2, chunked_prefill_size=7) as engine:
        check_embeds(engine, reference, [vectors_for(reference, length) for length in (3, 19)])


def test_a_tokens_own_vector_gives_its_answer_in_any_form(engine, reference):
    rows = reference.model.get_input_embeddings().weight[PROMPT]
    expected = engine.generate(None, GREEDY, PROMPT)["output_ids"]
    for form in (rows, rows.tolist(), rows.detach().double().numpy()):
        assert engine.generate(None, GREEDY, input_embeds=form)["output_ids"] == expected
    batch = asyncio.run(engine.async_generate(None, GREEDY, input_embeds=rows.expand(2, -1, -1)))
    assert [result["output_ids"] for result in batch] == [expected] * 2


@pytest.mark.parametrize(
    ("given", "keywords", "message"),
    [
        ([[0.5]], {}, "64 wide, not 1"),
        ([[0.5] * 64, [0.5]], {}, r"\[tokens\]\[width\]"),
        ([["a"] * 64], {}, r"\[tokens\]\[width\]"),
        *((given, {}, r"\[tokens\]\[width\]") for given in ([], [[]], [0.5], "text", 3, {"a": 1})),
        ([[1e300] * 64], {}, "finite"),
        (torch.zeros(600, 64), {}, "Send fewer vectors"),
        (torch.zeros(2, 64), {"input_ids": [1, 2]}, "exactly one"),
        (torch.zeros(2, 64), {"image_data": b"x"}, "Leave out image_data"),
        (torch.zeros(2, 64), {"return_logprob": True, "logprob_start_len": 0}, "no tokens to"),
    ],
)
def test_bad_ones_are_refused(engine, given, keywords, message):
    with pytest.raises(RequestError, match=message):
        engine.generate(input_embeds=given, **keywords)
    assert_at_rest(engine)


@full
def test_the_fallback_refuses_them(tiny_llama):
    refused = pytest.raises(RequestError, match="takes no input_embeds")
    with small_engine(tiny_llama, model_impl="transformers") as engine, refused:
        engine.generate(input_embeds=torch.zeros(2, 64))
