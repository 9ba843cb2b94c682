"""Stages, experts and DP attention, alone and together, against transformers in float32."""

import pytest

from graftwork import Engine
from graftwork.api import ConfigurationError
from tests.support import deferred_ranks
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import GREEDY, PROMPT, state, wait_until
from tests.support.parity import branching_prompts, check_greedy
from tests.support.ranks import descendants, have_ended, open_ranks
from tests.support.reference import Reference
from tests.support.speculation import PINNED

A2A = {"moe_a2a_backend": "all_to_all"}
TWO_STAGES = {"tp_size": 1, "pp_size": 2}


def case(name, layout, *more, quick=False):
    words = [name, *(f"{key}={value}" for key, value in layout.items())]
    marks = () if quick else pytest.mark.full
    return pytest.param(name, layout, *more, marks=marks, id="-".join(words))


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
        case("mixtral", {"tp_size": 2, "attn_dp_size": 2, "dp_size": 2, "ep_size": 2}, 0.8),
        case("llama", {"tp_size": 2, "attn_dp_size": 2}, 1.01),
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


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        case("gemma2", TWO_STAGES),
        case("llama", {"tp_size": 2, "pp_size": 2}),
        case("llama", TWO_STAGES | PINNED | {"speculative_algorithm": "NGRAM"}),
        case("qwen3_moe", {"tp_size": 2, "ep_size": 2}),
        case("qwen3_moe", {"tp_size": 2, "attn_dp_size": 2, "ep_size": 2}),
        case("gpt_oss", {"tp_size": 4, "attn_dp_size": 2} | A2A),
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
        ({"tp_size": 2, "attn_dp_size": 2, "pp_size": 2}, "can't be used with pp_size"),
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
        case("qwen3_next", TWO_STAGES, "can't split Qwen3Next.*pp_size"),
        case("qwen3_next", {"tp_size": 2, "attn_dp_size": 2}, "can't split Qwen3Next.*tp_size"),
    ],
)
def test_a_model_that_does_not_fit_the_layout_is_refused(variant, name, layout, complaint):
    before = descendants()
    with pytest.raises(ConfigurationError, match=complaint), open_ranks(variant(name), **layout):
        pass
    wait_until(lambda: have_ended(descendants() - before), 5)
