"""Each side may split the model in its own way."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from graftwork.api import EngineError
from tests.support import deferred_ranks
from tests.support.disaggregation import (
    DECODE,
    PARTNERS,
    PREFILL,
    STAGED_PARTNERS,
    Pair,
    open_layouts,
    states,
    total,
    wait_for_rest,
    write_deep,
)
from tests.support.engines import GREEDY, small_engine, wait_until
from tests.support.parity import branching_prompts, check_greedy
from tests.support.processes import descendants, free_port, have_ended
from tests.support.ranks import followers
from tests.support.reference import Reference

pytestmark = [pytest.mark.full, pytest.mark.timeout(600)]

LONG = list(range(10, 110))
NGRAM = {"speculative_algorithm": "NGRAM", "speculative_ngram_min_match_window_size": 1}
PLAIN = {"dtype": "float32", "skip_tokenizer_init": True}


@pytest.mark.parametrize(
    ("name", "platform", "prefill", "decode"),
    [
        ("gemma2", "cpu", {"pp_size": 3}, {}),
        ("llama", "deferred", {"pp_size": 2}, {"pp_size": 3}),
        ("llama", "deferred", {}, {"pp_size": 2, "tp_size": 2}),
        ("llama", "cpu", {"pp_size": 2, "tp_size": 2}, {}),
        # Three ranks hold two KV heads, so one has a copy.
        ("qwen3_moe", "cpu", {"tp_size": 3}, PARTNERS),
        ("qwen3_moe", "deferred", PARTNERS, {"tp_size": 3}),
        ("deepseek_v3", "cpu", {"pp_size": 2}, {"tp_size": 4, "attn_dp_size": 2, "ep_size": 4}),
        ("gpt_oss", "cpu", {}, STAGED_PARTNERS | NGRAM),
    ],
    ids=str,
)
def test_matches_transformers(tmp_path, monkeypatch, name, platform, prefill, decode):
    monkeypatch.setenv(deferred_ranks.FOLDER_VARIABLE, str(tmp_path))
    path = write_deep(tmp_path / "model", name)
    reference, prompts = Reference(path), [*branching_prompts(), LONG]
    with open_layouts(path, platform, prefill, decode) as pair:
        check_greedy(pair, reference, prompts, 6, logprob_start_len=0)
        check_greedy(pair, reference, [[*prompt, 3, 4, 5, 6, 7] for prompt in prompts], 3)
        for engine in (pair.prefill, pair.decode):
            assert all(state["num_transferred_pages"] for state in states(engine))
    assert not any(one["hidden_syncs"] for one in deferred_ranks.read_counters(tmp_path))


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_killed_stage_fails_both_halves_and_the_other_server_goes_on(tmp_path, role):
    path, before = write_deep(tmp_path, "qwen3_moe"), descendants()
    sides = {"prefill": PREFILL | {"disaggregation_bootstrap_port": free_port(count=2)}}
    sides["decode"] = DECODE
    sides[role] = sides[role] | STAGED_PARTNERS | {"in_process": False}
    with ExitStack() as cleanup:
        threads = cleanup.enter_context(ThreadPoolExecutor(4))
        engines = [small_engine(path, **options | PLAIN) for options in sides.values()]
        pair = Pair(*map(cleanup.enter_context, engines), threads)
        check_greedy(pair, Reference(path), branching_prompts(), 3)
        processes = descendants() - before
        pair.prefill.pause_generation("in_place")
        halves = pair.start(None, GREEDY, LONG, routed_dp_rank=0)
        for engine in (pair.prefill, pair.decode):
            wait_until(lambda engine=engine: total(engine, "num_open_transfers"))
        pair.catch_up(routed_dp_rank=0)
        followers(processes)[0].kill()
        for half in halves:
            with pytest.raises(EngineError, match=f"signal 9|connection to the {role} server"):
                half.result(60)
        wait_until(lambda: have_ended(processes))
        wait_for_rest(pair.decode if role == "prefill" else pair.prefill)
