"""Two engines give the results of one."""

import json

import pytest

from graftwork.api import ConfigurationError, EngineError
from tests.gpu.checkpoints import write_sized
from tests.gpu.test_disaggregation import check_two_processes
from tests.support import deferred_ranks
from tests.support.adapters import Tuned, check_mixed, lora_paths
from tests.support.checkpoints import write_checkpoint
from tests.support.disaggregation import DECODE, Pair, check_retraction, open_pair, states, total
from tests.support.engines import GREEDY, PLATFORMS, small_engine, wait_until
from tests.support.parity import branching_prompts, check_greedy, open_engine
from tests.support.processes import free_port
from tests.support.reference import Reference
from tests.support.speculation import PINNED, ReferenceHead, Spy, count_drafts, write_tame_target
from tests.support.vision import VisionReference, mixed_prompts, write_vision_model

full = pytest.mark.full
LONG = list(range(10, 110))
PROCESSES = {"in_process": False}


@pytest.mark.parametrize("platform", PLATFORMS)
def test_a_pair_matches_transformers(tiny_llama, reference, platform):
    prompts = branching_prompts()
    with open_pair(tiny_llama, platform, page_size=4, chunked_prefill_size=24) as pair:
        check_greedy(pair, reference, prompts, 6)
        assert total(pair.prefill, "num_transferred_pages") == sum(
            -(-(len(prompt) - 1) // 4) for prompt in prompts
        )
        assert [result["output_ids"] for result in pair.last_prefill] == [[]] * len(prompts)
        # Now both have the prefixes, and only the prefill server can score them.
        metas = check_greedy(pair, reference, prompts, 6)
        assert [meta["cached_tokens"] for meta in metas] == [(len(p) - 1) // 4 * 4 for p in prompts]
        check_greedy(pair, reference, prompts, 3, logprob_start_len=0)
        assert not any(r["meta_info"]["input_token_logprobs"] for r in pair.last_prefill)


def test_the_decode_engine_reads_no_prompt(tiny_llama, reference):
    with open_pair(tiny_llama, chunked_prefill_size=8) as pair:
        check_greedy(pair, reference, [LONG], 3, logprob_start_len=5)
        assert (total(pair.prefill, "num_steps"), total(pair.decode, "num_steps")) == (13, 3)


@pytest.mark.parametrize("with_grammar", [False, pytest.param(True, marks=full)])
def test_sampling_gives_what_one_engine_does(tiny_llama, with_grammar):
    schema = json.dumps({"type": "array", "items": {"type": "boolean"}, "maxItems": 3})
    sampled = {"temperature": 0.9, "sampling_seed": 7, "max_new_tokens": 12, "n": 3}
    calls = [
        ("Grafts take in spring", sampled | {"top_p": 0.9, "min_new_tokens": 12}),
        (["One", "and then a longer one"], sampled | {"frequency_penalty": 1.5}),
        ("Grafts take in spring", GREEDY | {"repetition_penalty": 1.8, "logit_bias": {"40": 3}}),
        ("Only scored", {"max_new_tokens": 0}),
    ]
    if with_grammar:
        calls.append(("A list:", sampled | {"json_schema": schema, "max_new_tokens": 40}))

    def outcome(engine, prompt, params, **keywords):
        results = engine.generate(prompt, params, **keywords)
        results = results if isinstance(results, list) else [results]
        return [(r["text"], r["output_ids"], r["meta_info"]["finish_reason"]) for r in results]

    with (
        open_engine(tiny_llama, "cpu", skip_tokenizer_init=False) as (alone, _),
        open_pair(tiny_llama, skip_tokenizer_init=False) as pair,
    ):
        for call in calls:
            assert outcome(pair, *call) == outcome(alone, *call)
        for rooms in ([1, 2], [3, 4, 5, 6, 7, 8]):
            places = {"bootstrap_room": rooms, "bootstrap_host": ["localhost"] * len(rooms)}
            assert outcome(pair, *calls[1], **places) == outcome(alone, *calls[1])


@full
def test_adapters(tiny_llama, reference, tmp_path):
    references = {None: reference, "a": Tuned(reference, tmp_path, target_modules=["k_proj"])}
    with open_pair(tiny_llama, lora_paths=lora_paths(references)) as pair:
        check_mixed(pair, references, branching_prompts()[:3], 4)


@pytest.mark.parametrize("platform", ["cpu", pytest.param("deferred", marks=full)])
def test_small_pools_and_buffers_only_make_requests_wait(tiny_llama, reference, platform):
    prompts = [[seed, *LONG[:40]] for seed in range(8)]
    decode = {"max_total_tokens": 128, "schedule_conservativeness": 0}
    with open_pair(tiny_llama, platform, {"max_total_tokens": 48}, decode, page_size=4) as pair:
        check_retraction(pair, reference, prompts[:2], 30)
        check_greedy(pair, reference, prompts[2:], 30)


@pytest.mark.parametrize("algorithm", ["NGRAM", pytest.param("STANDALONE", marks=full)])
def test_the_decode_engine_speculates(tiny_llama, reference, algorithm):
    decode = PINNED | {"speculative_algorithm": algorithm, "max_total_tokens": 128}
    if algorithm == "STANDALONE":
        decode["speculative_draft_model_path"] = tiny_llama
    else:
        decode["speculative_ngram_min_match_window_size"] = 1
    results = []
    with open_pair(tiny_llama, decode=decode, page_size=4) as pair:
        for first in range(4):  # Later prompts arrive in pages that hold others' draft KV.
            prompt = [first, *range(256)][: 60 + first]
            params = GREEDY | {"max_new_tokens": 24}
            results.append(pair.generate(input_ids=prompt, sampling_params=params))
            reference.assert_matches(prompt, results[-1])
    accepted, rejected = count_drafts(results)
    assert (accepted > 40 and not rejected) if algorithm == "STANDALONE" else accepted + rejected


@full
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("deepseek_v3", {}),
        ("gemma2", {}),
        ("llama", {"enable_hierarchical_cache": True, "page_size": 4}),
        ("llama", {"disable_radix_cache": True, "page_size": 1}),
    ],
)
def test_other_kinds_of_kv(variant, name, options):
    with open_pair(variant(name), "deferred", max_total_tokens=160, **options) as pair:
        for _ in range(2):
            check_greedy(pair, Reference(variant(name)), [*branching_prompts(), LONG], 4)


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"kv_cache_dtype": "fp8_e4m3"}])
def test_narrow_types_arrive_bit_for_bit(tiny_llama, options):
    """A prefix hit on all but the last token is what the decode engine does too."""
    call = {"input_ids": LONG[:33], "sampling_params": GREEDY, "return_logprob": True}
    with open_engine(tiny_llama, "cpu", **options) as (alone, _):
        expected = [alone.generate(**call) for _ in range(2)][1]["meta_info"]
    with open_pair(tiny_llama, **options) as pair:
        found = pair.generate(**call)["meta_info"]
    assert found["output_token_logprobs"] == expected["output_token_logprobs"]


@full
@pytest.mark.parametrize(
    ("family", "ranks"),
    [("idefics3", {}), ("qwen2_5_vl", {}), ("qwen2_5_vl", {"pp_size": 2, **PROCESSES})],
    ids=str,
)
def test_images(tmp_path, family, ranks):
    path = write_vision_model(tmp_path, family)
    with open_pair(path, skip_tokenizer_init=False, max_total_tokens=2048, **ranks) as pair:
        VisionReference(path).check(pair, mixed_prompts())


@full
@pytest.mark.parametrize(("prefill", "decode"), [(2, 2), (2, 1), (1, 3)])
def test_ranks_need_not_split_the_heads_alike(tmp_path, prefill, decode):
    path = write_checkpoint(tmp_path, num_attention_heads=6, num_key_value_heads=3, hidden_size=96)
    sizes = [{"tp_size": size, "in_process": size == 1} for size in (prefill, decode)]
    with open_pair(path, "cpu", *sizes, chunked_prefill_size=24) as pair:
        check_greedy(pair, Reference(path), [*branching_prompts(), LONG], 6, logprob_start_len=0)


@full
def test_ranks_with_latent_attention_and_split_experts(variant):
    path, ranks = variant("deepseek_v3"), {"tp_size": 2, "ep_size": 2, **PROCESSES}
    with open_pair(path, **ranks) as pair:
        check_greedy(pair, Reference(path), branching_prompts(), 6)


@full
def test_ranks_with_overlap_and_queued_collectives(tiny_llama, reference, tmp_path, monkeypatch):
    monkeypatch.setenv(deferred_ranks.FOLDER_VARIABLE, str(tmp_path))
    with open_pair(tiny_llama, tp_size=2, **PROCESSES, **deferred_ranks.KEYWORDS) as pair:
        check_greedy(pair, reference, branching_prompts(), 4)
    assert [one["hidden_syncs"] for one in deferred_ranks.read_counters(tmp_path)] == [[]] * 4


@full
def test_what_the_gpu_test_does(tmp_path):
    check_two_processes(write_sized(tmp_path, "qwen2", "cpu"), "cpu", dtype="bfloat16")


@full
def test_replicas_on_both_sides(tiny_llama, reference):
    prefill = {"disaggregation_bootstrap_port": free_port(count=2)}
    with open_pair(tiny_llama, "cpu", prefill, dp_size=2, **PROCESSES) as pair:
        check_greedy(pair, reference, branching_prompts(), 6)
        check_greedy(pair, reference, [LONG], 6, routed_dp_rank=1)
        for engine in (pair.prefill, pair.decode):
            assert all(state["num_transferred_pages"] for state in states(engine))


@pytest.mark.parametrize("mode", ["prefill", "decode"])
def test_the_fake_transfer_needs_no_other_server(tiny_llama, mode):
    options = {"disaggregation_mode": mode, "disaggregation_transfer_backend": "fake"}
    with open_engine(tiny_llama, "cpu", chunked_prefill_size=10, **options) as (engine, _):
        result = engine.generate(input_ids=LONG, sampling_params=GREEDY, return_logprob=True)
        scores = [score for score, _, _ in result["meta_info"]["output_token_logprobs"]]
        assert len(scores) == (8 if mode == "decode" else 0)
        assert all(-30 < score <= 0 for score in scores)
        assert total(engine, "num_steps") == (8 if mode == "decode" else 10)
        wait_until(lambda: not total(engine, "num_open_transfers"))


@full
@pytest.mark.parametrize("ranks", [{}, {"pp_size": 2, "tp_size": 2, **PROCESSES}], ids=str)
def test_a_draft_head_gets_the_features_of_the_prompt(tmp_path, ranks):
    target = write_tame_target(tmp_path / "target")
    head, spy = ReferenceHead(target, third=True), Spy("EAGLE3")
    options = PINNED | {"speculative_draft_model_path": head.save(tmp_path), "page_size": 4}
    prefill = {"speculative_algorithm": "EAGLE3", **ranks}
    decode = {"speculative_algorithm": "spy", "plugins": [spy]}
    with open_pair(target, "cpu", prefill, decode, **options) as pair:
        check_greedy(pair, Reference(target), [*branching_prompts(), LONG], 8)
        assert any(drafts for _, drafts in spy.seen)
        for text, drafts in spy.seen:
            assert drafts == head.draft(text, len(drafts))
        with small_engine(target, **DECODE, page_size=4, dtype="float32") as plain:
            for half in Pair(pair.prefill, plain, pair.threads).start(None, GREEDY, LONG):
                with pytest.raises(EngineError, match="disagree on the draft head"):
                    half.result(20)


@pytest.mark.parametrize(
    ("name", "options", "named"),
    [
        ("qwen3_next", {}, "recurrent layers"),
        ("llama", {"is_embedding": True}, "embeds or classifies"),
        ("llama", {"disaggregation_transfer_backend": "ascend"}, "no KV transfer named 'ascend'"),
    ],
)
def test_what_is_refused_at_start_up(variant, name, options, named):
    with pytest.raises(ConfigurationError, match=f"(?s)(?=.*(disaggregation|transfer)).*{named}"):
        small_engine(variant(name), **DECODE | options)
