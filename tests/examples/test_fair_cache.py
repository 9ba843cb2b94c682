import pytest

from examples.plugins import fair_cache
from graftwork import testing
from tests.support.engines import GREEDY, assert_at_rest, small_engine


@pytest.mark.full
class TestFairCache(testing.CacheContract):
    provider = "fair_cache"
    plugins = [fair_cache]


@pytest.mark.parametrize(("cache", "kept"), [("fair_cache", 32), ("radix", 0)])
def test_one_tenants_flood_leaves_anothers_prefix(tiny_llama, cache, kept):
    sizes = {"max_total_tokens": 256, "page_size": 4}
    with small_engine(tiny_llama, plugins=[fair_cache], cache_backend=cache, **sizes) as engine:
        prompt = list(range(33))
        first = engine.generate(None, GREEDY, prompt, cache_salt="quiet")
        engine.generate(None, GREEDY, [[id_] * 60 for id_ in range(8)], cache_salt="loud")
        again = engine.generate(None, GREEDY, prompt, cache_salt="quiet")
        assert again["meta_info"]["cached_tokens"] == kept
        assert again["output_ids"] == first["output_ids"]
        assert_at_rest(engine)
