import random
from pathlib import Path

import pytest

from graftwork.api import ConfigurationError, EngineError, RequestError
from graftwork_hardware_host import limits
from tests.support.engines import assert_at_rest, small_engine, state
from tests.support.parity import check_greedy
from tests.support.reference import Reference
from tests.support.tiers import ask, close_to, evict_all, flush, prompt, settle, tiered_engine


def assert_returns_from_the_host(engine, **keywords):
    expected, found = ask(engine, prompt(0), **keywords)
    assert found == (0, 0, 0)
    evict_all(engine)
    settle(engine)
    assert ask(engine, prompt(0), **keywords) == (close_to(expected), (0, 48, 0))


@pytest.mark.parametrize("policy", ["write_through", "write_back"])
def test_a_crowd_that_overflows_both_pools_matches_transformers(tiny_llama, policy):
    options = {"hicache_write_policy": policy, "max_total_tokens": 96, "hicache_ratio": 1.5}
    rng, reference = random.Random(0), Reference(tiny_llama)
    prompts = [prompt(n % 5, 30) + prompt(n, rng.randrange(1, 9)) for n in range(15)]
    with tiered_engine(tiny_llama, "deferred", **options) as engine:
        metas = check_greedy(engine, reference, prompts, 4)
        assert sum(meta["cached_tokens_details"]["host"] for meta in metas) > 50
        settle(engine)
        assert_at_rest(engine)


def test_a_prefix_returns_from_the_host_until_a_flush(tiny_llama):
    with tiered_engine(tiny_llama, "deferred") as engine:
        assert_returns_from_the_host(engine)
        assert ask(engine, prompt(0))[1] == (48, 0, 0)
        ask(engine, prompt(1, 29))
        assert ask(engine, prompt(0))[1] == (32, 16, 0)
        flush(engine)
        assert state(engine)["num_cached_host_pages"] == 0
        assert_returns_from_the_host(engine)
        with pytest.raises(RequestError, match="hicache_storage_backend"):
            engine.clear_hicache_storage()


@pytest.mark.parametrize(
    ("policy", "kept"),
    [("write_through", [13, 13]), ("write_through_selective", [0, 12]), ("write_back", [0, 0])],
)
def test_the_policy_decides_when_a_page_is_copied(tiny_llama, policy, kept):
    with tiered_engine(tiny_llama, hicache_write_policy=policy) as engine:
        for expected in kept:
            ask(engine, prompt(0))
            settle(engine)
            assert state(engine)["num_cached_host_pages"] == expected
        evict_all(engine)
        assert ask(engine, prompt(0))[1] == (0, 48, 0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("deepseek_v3", {}),
        ("gemma2", {}),
        ("llama", {"kv_cache_dtype": "fp8_e4m3"}),
        ("llama", {"speculative_algorithm": "NGRAM"}),
    ],
)
def test_other_kinds_of_kv_return_too(variant, name, options):
    with tiered_engine(variant(name), **options) as engine:
        assert_returns_from_the_host(engine)


def test_the_pages_of_a_failed_step_are_not_kept(tiny_llama, monkeypatch):
    with tiered_engine(tiny_llama) as engine:
        monkeypatch.setattr("graftwork.runner.attention.AttentionRouter.attend", None)
        with pytest.raises(EngineError, match="step failed"):
            ask(engine, prompt(0))
        monkeypatch.undo()
        assert_returns_from_the_host(engine)


def test_released_memory_leaves_no_page_behind(tiny_llama):
    with tiered_engine(tiny_llama, enable_memory_saver=True) as engine:
        ask(engine, prompt(0))
        engine.release_memory_occupation(["kv_cache"])
        engine.resume_memory_occupation(["kv_cache"])
        assert_returns_from_the_host(engine)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("qwen3_next", {}, "recurrent"),
        ("llama", {"disable_radix_cache": True}, "disable_radix_cache"),
        ("llama", {"hicache_ratio": 0}, "hicache_ratio leaves no room"),
        ("llama", {"hicache_size": 1e6}, "hicache_size asks for"),
        ("llama", {"hicache_ratio": 1e308}, "hicache_ratio asks for"),
        ("llama", {"hicache_storage_backend": "mooncake"}, "'mooncake'. Usable here: file"),
        ("llama", {"hicache_storage_backend_extra_config": "{}x"}, "needs hicache_storage_backend"),
        ("llama", {"hicache_storage_key_scheme": "unified"}, "hicache_storage_key_scheme"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(variant, name, options, cause):
    with pytest.raises(ConfigurationError, match=cause):
        tiered_engine(variant(name), **options)


def test_a_containers_limit_bounds_the_tier(variant, monkeypatch):
    monkeypatch.setattr(limits, "_groups", lambda *_: [(Path("container"), True)])
    monkeypatch.setattr(limits, "_read_bound", lambda *_: limits.Memory(10**9, 5 * 10**8))
    with pytest.raises(ConfigurationError, match=r"1\.0 GB of host memory, and only 0\.5 GB"):
        tiered_engine(variant("llama"), hicache_size=1)


def test_without_a_tier_there_is_nothing_to_clear(tiny_llama):
    with small_engine(tiny_llama) as engine, pytest.raises(RequestError, match="no cache tier"):
        engine.clear_hicache_storage()
