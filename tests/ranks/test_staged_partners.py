"""DP attention over two stages, with many features on. The last test kills a rank."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import deferred_ranks
from tests.support.adapters import Tuned, check_mixed
from tests.support.checkpoints import write_checkpoint
from tests.support.disaggregation import states
from tests.support.engines import ENDLESS, GREEDY, PLATFORMS, PROMPT, small_engine, wait_until
from tests.support.parity import branching_prompts, check_greedy
from tests.support.processes import descendants
from tests.support.ranks import Partners, check_killing, followers
from tests.support.reference import Reference
from tests.support.tiers import ask, close_to, prompt
from tests.support.variants import FAMILIES

pytestmark = pytest.mark.full

SHAPE = FAMILIES["qwen3_moe"] | {"num_hidden_layers": 3}
POOL = 128


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), "qwen3_moe", False, **SHAPE)


@pytest.fixture(scope="module")
def reference(path):
    return Reference(path)


@pytest.fixture(scope="module", params=PLATFORMS)
def started(request, path, tmp_path_factory):
    before = descendants()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(deferred_ranks.FOLDER_VARIABLE, str(tmp_path_factory.mktemp("counters")))
        engine = small_engine(
            path,
            in_process=False,
            tp_size=2,
            dp_size=2,
            enable_dp_attention=True,
            pp_size=2,
            ep_size=2,
            dtype="float32",
            skip_tokenizer_init=True,
            page_size=4,
            chunked_prefill_size=24,
            max_total_tokens=POOL,
            schedule_conservativeness=0,
            enable_lora=True,
            enable_hierarchical_cache=True,
            hicache_ratio=8,
            enable_memory_saver=True,
            enable_weights_cpu_backup=True,
            **deferred_ranks.KEYWORDS if request.param == "deferred" else {},
        )
    with engine:
        yield engine, descendants() - before


@pytest.fixture
def engine(started):
    yield (engine := started[0])
    wait_until(lambda: not any(state["num_used_pages"] for state in states(engine)))
    for state in states(engine):
        assert state["num_free_pages"] + state["num_cached_pages"] == state["num_pages"]


def keep_busy(engine, dp_rank):
    """Streams that go on until they are closed, as they take turns in the pool."""
    many = [[index % 256, 7] for index in range(200)]
    next(stream := engine.generate(None, ENDLESS, many, stream=True, routed_dp_rank=dp_rank))
    return stream


class TestOverTwoStages(Partners):
    pass


def test_a_replica_retracts_while_the_other_keeps_the_stages_full(engine, reference):
    before, busy = states(engine)[0]["num_retractions"], keep_busy(engine, 1)
    check_greedy(engine, reference, [[i, *range(28)] for i in range(4)], 16, routed_dp_rank=0)
    assert states(engine)[0]["num_retractions"] > before
    busy.close()


def test_aborts_and_a_new_adapter_with_steps_in_every_stage(engine, reference, tmp_path):
    tuned = Tuned(reference, tmp_path, r=4, target_modules=["q_proj", "o_proj"])
    busy = [keep_busy(engine, dp_rank) for dp_rank in (0, 1)]
    assert engine.load_lora_adapter("tuned", tuned.path).success
    busy[0].close()
    check_greedy(engine, reference, branching_prompts()[:2], 4, routed_dp_rank=0)
    busy[1].close()
    check_mixed(engine, {None: reference, "tuned": tuned}, branching_prompts()[:2], 3)
    assert engine.unload_lora_adapter("tuned").success


def test_a_prefix_returns_from_the_host(engine):
    expected, _ = ask(engine, prompt(0), routed_dp_rank=1)
    wait_until(lambda: not states(engine)[1]["num_tier_transfers"])
    ask(engine, prompt(1, POOL - 3), routed_dp_rank=1)
    assert ask(engine, prompt(0), routed_dp_rank=1) == (close_to(expected), (0, 48, 0))


def test_weights_and_memory_change_in_every_stage(engine, reference, tmp_path):
    other = write_checkpoint(tmp_path, "qwen3_moe", False, seed=1, **SHAPE)
    long = GREEDY | {"max_new_tokens": 40}
    stream = engine.generate(None, long, PROMPT, stream=True, return_logprob=True, routed_dp_rank=0)
    next(stream)
    with ThreadPoolExecutor(1) as thread:
        update = thread.submit(engine.update_weights_from_disk, other)
        *_, result = stream
        assert update.result()[0]
    reference.assert_matches(PROMPT, result)
    engine.release_memory_occupation()
    engine.resume_memory_occupation()
    check_greedy(engine, Reference(other), [PROMPT] * 2, 3)


def test_killing_a_stage_of_the_idle_replica_ends_both(started):
    engine, processes = started
    [victim] = [one for one in followers(processes) if one.cmdline()[-2] == "1"]
    check_killing(victim, [keep_busy(engine, 0)], processes)
