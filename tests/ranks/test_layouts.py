"""Stages, experts and DP attention, alone and together, against transformers in float32."""

import pytest

from graftwork import Engine
from graftwork.api import ConfigurationError
from tests.support import deferred_ranks, meeting_stages
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import ENDLESS, GREEDY, PROMPT, ROOMY, small_engine, state, wait_until
from tests.support.parity import branching_prompts, check_greedy
from tests.support.processes import descendants, have_ended
from tests.support.ranks import check_killing, followers, open_ranks
from tests.support.reference import Reference
from tests.support.speculation import PINNED
from tests.support.variants import EXPERTS

A2A = {"moe_a2a_backend": "all_to_all"}
TWO_STAGES = {"tp_size": 1, "pp_size": 2}
STAGED_PARTNERS = {"tp_size": 2, "attn_dp_size": 2, "pp_size": 2}


def case(name, layout, *more):
    words = [name, *(f"{key}={value}" for key, value in layout.items())]
    return pytest.param(name, layout, *more, marks=pytest.mark.full, id="-".join(words))


@pytest.mark.parametrize(
    ("name", "layout", "most_weights"),
    [
        # Tied embeddings, and a window that only the second stage has.
        case("qwen2", TWO_STAGES, 0.65),
        case("gemma2", TWO_STAGES, 0.65),
        case("gpt2", TWO_STAGES, 0.7),
        case("gpt2", {"tp_size": 3}, 0.65),
        case("deepseek_v3", TWO_STAGES, 0.65),
        case("llama-biases", {"tp_size": 2, "pp_size": 2}, 0.3),
        case("llama", TWO_STAGES | {"dp_size": 2}, 0.55),
        case("gpt_oss", {"tp_size": 3, "ep_size": 3}, 0.5),
        case("gpt_oss", {"tp_size": 4, "ep_size": 2} | A2A, 0.4),
        case("granitemoe", {"tp_size": 2, "moe_a2a_backend": "deepep"}, 0.55),
        case("qwen3_moe", {"tp_size": 2, "ep_size": 2, "pp_size": 2}, 0.3),
        case("mixtral", {"tp_size": 3, "deepep_mode": "low_latency"} | A2A, 0.5),
        case("gpt_oss", {"tp_size": 3, "attn_dp_size": 3}, 0.75),
        case("deepseek_v3", {"tp_size": 4, "attn_dp_size": 2} | A2A, 0.55),
        case("llama", {"tp_size": 2, "attn_dp_size": 2}, 1.01),
        # Its first stage has no experts.
        case("deepseek_v3", STAGED_PARTNERS | {"tp_size": 4} | A2A, 0.35),
        case("gpt_oss", STAGED_PARTNERS, 0.5),
        case("qwen3_next", {"tp_size": 2, "pp_size": 2}, 0.4),
        case("qwen3_5_text", {"tp_size": 2}, 0.6),
        case("qwen3_5_moe_text", {"tp_size": 2, "attn_dp_size": 2}, 0.9),
    ],
)
def test_matches_transformers(variant, name, layout, most_weights):
    reference = Reference(variant(name))
    with open_ranks(variant(name), chunked_prefill_size=32, page_size=4, **layout) as engine:
        check_greedy(engine, reference, branching_prompts(), 7, logprob_start_len=0)
        check_greedy(engine, reference, [PROMPT], 3)
        whole = sum(weight.nbytes for weight in reference.model.parameters())
        assert state(engine)["memory_usage"]["weight"] * 2**30 < most_weights * whole


@pytest.mark.full
def test_layers_that_do_not_divide_in_a_pool_that_forces_retractions(tmp_path):
    path = write_checkpoint(tmp_path, "llama", False, num_hidden_layers=5)
    tight = {"max_total_tokens": 96, "page_size": 4, "schedule_conservativeness": 0}
    with open_ranks(path, tp_size=1, pp_size=3, chunked_prefill_size=8, **tight) as engine:
        check_greedy(engine, Reference(path), [[i, 5, 6, 7, 8] for i in range(6)], 40)
        assert state(engine)["num_retractions"]


@pytest.mark.full
@pytest.mark.parametrize("layout", [{"tp_size": 1, "pp_size": 3}, STAGED_PARTNERS], ids=str)
def test_all_stages_work_at_the_same_time(tmp_path, monkeypatch, layout):
    path = write_checkpoint(tmp_path / "model", "mixtral", False, num_hidden_layers=3, **EXPERTS)
    monkeypatch.setenv(meeting_stages.FOLDER_VARIABLE, str(folder := tmp_path / "meeting"))
    with open_ranks(path, **layout | meeting_stages.KEYWORDS) as engine:
        folder.mkdir()
        engine.generate(None, GREEDY, [[5], [6], [7]], routed_dp_rank=0)
    assert len(list(folder.iterdir())) == layout["pp_size"]


@pytest.mark.full
@pytest.mark.parametrize("victim", ["0", "1", "2"], ids=["leader", "first", "middle"])
def test_killing_any_stage_fails_its_requests_and_leaves_no_process(tmp_path, victim):
    before, path = descendants(), write_checkpoint(tmp_path, num_hidden_layers=3)
    with small_engine(path, in_process=False, pp_size=3, **ROOMY) as engine:
        processes = descendants() - before
        streams = [engine.generate(None, ENDLESS, [i], stream=True) for i in range(3)]
        for stream in streams:
            next(stream)
        ranks = {one.cmdline()[-1]: one for one in followers(processes)}
        check_killing(ranks.get(victim, ranks["1"].parent()), streams, processes)


@pytest.mark.full
def test_replicas_that_share_no_experts_with_a_lost_one_go_on(variant):
    before, path = descendants(), variant("mixtral")
    with open_ranks(path, attn_dp_size=2, dp_size=2, ep_size=2) as engine:
        by_replica = {one.cmdline()[-1]: one for one in descendants() - before}
        by_replica["2"].kill()
        wait_until(lambda: set(engine.lost_replicas) == {2, 3} and have_ended([by_replica["3"]]))
        check_greedy(engine, Reference(path), branching_prompts(), 4)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        case("gemma2", TWO_STAGES),
        case("llama", {"tp_size": 2, "pp_size": 2}),
        case("llama", TWO_STAGES | PINNED | {"speculative_algorithm": "NGRAM"}),
        case("qwen3_moe", {"tp_size": 2, "ep_size": 2}),
        case("qwen3_moe", {"tp_size": 2, "attn_dp_size": 2, "ep_size": 2}),
        case("gpt_oss", {"tp_size": 4, "attn_dp_size": 2} | A2A),
        case("gpt_oss", STAGED_PARTNERS | A2A),
        case("qwen3_moe", STAGED_PARTNERS | PINNED | {"speculative_algorithm": "NGRAM"}),
    ],
)
def test_with_overlap_and_recorded_collectives(variant, name, layout, tmp_path, monkeypatch):
    monkeypatch.setenv(deferred_ranks.FOLDER_VARIABLE, str(tmp_path))
    reference, sizes = Reference(variant(name)), {"chunked_prefill_size": 24}
    with open_ranks(variant(name), **layout | sizes | deferred_ranks.KEYWORDS) as engine:
        assert not engine.get_server_info()["disable_overlap_schedule"]
        engine.generate(None, GREEDY, PROMPT)
        before = sum(one["replays"] for one in deferred_ranks.read_counters(tmp_path))
        check_greedy(engine, reference, [*branching_prompts(), PROMPT * 4], 9)
        check_greedy(engine, reference, [PROMPT], 4)
        counters = deferred_ranks.read_counters(tmp_path)
    assert sum(one["replays"] for one in counters) > before
    assert [one["hidden_syncs"] for one in counters] == [[]] * len(counters)


@pytest.mark.parametrize(
    ("layout", "complaint"),
    [
        ({"pp_size": 2, "in_process": True}, "each rank needs a process"),
        ({"tp_size": 3, "ep_size": 2}, "Make tp_size a multiple of 2"),
        ({"dp_size": 2, "enable_dp_attention": True}, "dp_size=2 divides up"),
        ({"tp_size": 2, "attn_dp_size": 2, "enable_dp_attention": True}, "Give only one"),
        ({"tp_size": 2, "moe_a2a_backend": "absent"}, "no token exchange named 'absent'"),
    ],
)
def test_conflicts_are_refused(tiny_llama, layout, complaint):
    with pytest.raises(ConfigurationError, match=complaint):
        Engine(model_path=str(tiny_llama), device="cpu", **layout)


@pytest.mark.parametrize(
    ("name", "layout", "complaint"),
    [
        case("llama", {"tp_size": 1, "pp_size": 3}, "2 layers, too few for pp_size=3"),
        case("llama", {"tp_size": 2, "ep_size": 2}, "has no experts"),
        case("qwen3_next", {"tp_size": 1, "pp_size": 3}, "no recurrent layer. Lower pp_size"),
        case("qwen3_next", {"tp_size": 3}, "linear_num_key_heads is 2, too few"),
    ],
)
def test_a_model_that_does_not_fit_the_layout_is_refused(variant, name, layout, complaint):
    before = descendants()
    with pytest.raises(ConfigurationError, match=complaint), open_ranks(variant(name), **layout):
        pass
    wait_until(lambda: have_ended(descendants() - before))


def test_options_that_one_rank_cannot_use_are_named(tiny_llama, caplog):
    with small_engine(tiny_llama, enable_dp_attention=True, **A2A):
        assert "enable_dp_attention has no effect" in caplog.text
        assert "moe_a2a_backend has no effect" in caplog.text
