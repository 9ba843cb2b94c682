"""Each side may split the model in its own way."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from graftwork.api import EngineError
from tests.support import deferred_ranks
from tests.support.checkpoints import write_checkpoint
from tests.support.disaggregation import (
    DECODE,
    PREFILL,
    Pair,
    check_retraction,
    consecutive_free_ports,
    open_pair,
    states,
    total,
    wait_for_rest,
)
from tests.support.engines import GREEDY, small_engine, wait_until
from tests.support.parity import PLATFORMS, branching_prompts, check_greedy
from tests.support.processes import descendants, have_ended
from tests.support.ranks import followers
from tests.support.reference import Reference
from tests.support.variants import ALL

pytestmark = [pytest.mark.full, pytest.mark.timeout(600)]

LONG = list(range(10, 110))
PLAIN = {"dtype": "float32", "skip_tokenizer_init": True}
PARTNERS = {"tp_size": 2, "dp_size": 2, "enable_dp_attention": True}
STAGED_PARTNERS = PARTNERS | {"pp_size": 2, "ep_size": 2}


def write_deep(path, name):
    """Its layers divide unevenly among two stages."""
    return write_checkpoint(path, name, False, **ALL[name] | {"num_hidden_layers": 3})


def open_layouts(path, platform, prefill, decode, **options):
    """A side without a layout runs on a thread."""
    ranks = {"in_process": False} | (deferred_ranks.KEYWORDS if platform == "deferred" else {})
    prefill, decode = (layout and layout | ranks for layout in (prefill, decode))
    prefill = prefill | {"disaggregation_bootstrap_port": consecutive_free_ports(2)}
    return open_pair(path, "cpu", prefill, decode, page_size=4, chunked_prefill_size=24, **options)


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


class TestStagesAndDpAttentionOnBothSides:
    @pytest.fixture(scope="class")
    def path(self, tmp_path_factory):
        return write_deep(tmp_path_factory.mktemp("model"), "deepseek_v3")

    @pytest.fixture(scope="class")
    def reference(self, path):
        return Reference(path)

    @pytest.fixture(scope="class", params=PLATFORMS)
    def pair(self, request, path, tmp_path_factory):
        decode = STAGED_PARTNERS | {"max_total_tokens": 128, "schedule_conservativeness": 0}
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(deferred_ranks.FOLDER_VARIABLE, str(tmp_path_factory.mktemp("counters")))
            with open_layouts(path, request.param, STAGED_PARTNERS, decode) as pair:
                yield pair

    def test_matches_transformers(self, pair, reference):
        check_greedy(pair, reference, [*branching_prompts(), LONG], 6, logprob_start_len=0)

    @pytest.mark.parametrize("dp_rank", [0, 1])
    def test_with_idle_replicas(self, pair, reference, dp_rank):
        check_greedy(pair, reference, [LONG[dp_rank + 1 :], [5]], 4, routed_dp_rank=dp_rank)

    def test_retraction(self, pair, reference):
        prompts = [[seed, *LONG[:52]] for seed in range(2)]
        check_retraction(pair, reference, prompts, 20, routed_dp_rank=1)

    def test_aborts_at_any_moment_harm_no_neighbour(self, pair, reference):
        for round_ in range(6):
            prompts = [[round_, index, *LONG[:50]] for index in range(3)]
            ids = [f"{round_} {index}" for index in range(3)]
            calls = zip(prompts, ids, strict=True)
            started = [pair.start(None, GREEDY, prompt, rid=rid) for prompt, rid in calls]
            for _ in range(round_):
                total(pair.prefill, "num_steps")  # Each lets the loop go round once.
            pair.prefill.abort_request(ids[0])
            pair.decode.abort_request(ids[1])
            results = [[half.result(120) for half in halves][1] for halves in started]
            assert len(results[2]["output_ids"]) == 8
            reference.assert_matches(prompts[2], results[2])
        pair.assert_at_rest()


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_killed_stage_fails_both_halves_and_the_other_server_goes_on(tmp_path, role):
    path, before = write_deep(tmp_path, "qwen3_moe"), descendants()
    sides = {"prefill": PREFILL | {"disaggregation_bootstrap_port": consecutive_free_ports(2)}}
    sides["decode"] = DECODE
    sides[role] = sides[role] | STAGED_PARTNERS | {"in_process": False}
    with ExitStack() as cleanup:
        threads = cleanup.enter_context(ThreadPoolExecutor(4))
        engines = [small_engine(path, **options | PLAIN) for options in sides.values()]
        pair = Pair(*map(cleanup.enter_context, engines), threads)
        check_greedy(pair, Reference(path), branching_prompts(), 3)
        processes = descendants() - before
        pair.prefill.pause_generation("in_place")
        halves = pair.start(None, GREEDY, LONG)
        for engine in (pair.prefill, pair.decode):
            wait_until(lambda engine=engine: total(engine, "num_open_transfers"))
        pair.catch_up()
        followers(processes)[0].kill()
        for half in halves:
            with pytest.raises(EngineError, match=f"signal 9|connection to the {role} server"):
                half.result(60)
        wait_until(lambda: have_ended(processes))
        wait_for_rest(pair.decode if role == "prefill" else pair.prefill)
