"""The radix cache's eviction rules, against a model that keeps a record for each page."""

import gc
import itertools
import random
import sys
from array import array

import pytest

from graftwork.api import CacheContext, CacheKey, ConfigurationError
from graftwork.registry import Setup
from graftwork_cache_radix._tree import Node


def make_cache(rule="lru", page_size=1, in_use=lambda page: False):
    setup = Setup({"radix_eviction_policy": rule})
    context = CacheContext(page_size=page_size, in_use=in_use)
    return setup.build(setup.lookup("cache", "radix"), context)


def key(tokens, namespace=""):
    return CacheKey(array("i", tokens), namespace)


class NaiveCache:
    def __init__(self, rule, page_size, in_use):
        self.page_size, self.in_use = page_size, in_use
        self.fields = {"lru": ["used"], "lfu": ["hits", "used"]}[rule]
        self.records = {}
        self.clock = itertools.count()

    def prefixes(self, key):
        ends = range(self.page_size, len(key.token_ids) + 1, self.page_size)
        return [(key.namespace, *key.token_ids[:end]) for end in ends]

    def match(self, key):
        return [self.records[p]["page"] for p in self.prefixes(key) if p in self.records]

    def record_hit(self, key):
        for prefix in self.prefixes(key):
            self.records[prefix]["hits"] += 1
            self.records[prefix]["used"] = next(self.clock)

    def insert(self, key, pages):
        known = len(self.match(key))
        for prefix, page in zip(self.prefixes(key), pages, strict=True):
            self.records.setdefault(prefix, {"page": page, "hits": 0})["used"] = next(self.clock)
        return pages[known:]

    def evict_one(self):
        parents = {prefix[: -self.page_size] for prefix in self.records}
        leaves = [
            prefix
            for prefix, record in self.records.items()
            if prefix not in parents and not self.in_use(record["page"])
        ]
        if not leaves:
            return []
        least = min(leaves, key=lambda leaf: [self.records[leaf][f] for f in self.fields])
        return [self.records.pop(least)["page"]]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("page_size", [1, 4])
@pytest.mark.parametrize("rule", ["lru", "lfu"])
def test_evicts_exactly_the_pages_that_the_rule_names(rule, page_size, seed):
    rng, new_pages, held = random.Random(seed), itertools.count(), []

    def in_use(page):
        return any(page in pages for pages in held)

    cache, model = make_cache(rule, page_size, in_use), NaiveCache(rule, page_size, in_use)
    num_evicted = 0
    for _ in range(800):
        length = rng.randint(1, 10)
        tokens = rng.choices([0, 1], weights=[4 * page_size, 1], k=length * page_size)
        namespace = rng.choice(["", "other"])
        whole = key(tokens, namespace)
        found = model.match(whole)
        assert list(cache.match(whole).pages) == found
        action = rng.random()
        if action < 0.35:
            pages = list(itertools.islice(new_pages, length))
            assert list(cache.insert(whole, pages)) == model.insert(whole, pages)
        elif action < 0.55 and found:
            for either in (cache, model):
                either.record_hit(key(tokens[: len(found) * page_size], namespace))
            held.append(found)
        elif action < 0.8 and held:
            held.pop(rng.randrange(len(held)))
        else:
            count = rng.randint(1, 7)
            expected = [page for _ in range(count) for page in model.evict_one()]
            assert sorted(cache.evict(count)) == sorted(expected)
            num_evicted += len(expected)
    assert num_evicted > 200


@pytest.mark.parametrize(("rule", "first_to_go"), [("lru", 10), ("lfu", 20)])
def test_an_old_favourite_outlives_a_newcomer_only_under_lfu(rule, first_to_go):
    cache = make_cache(rule)
    cache.insert(key([1]), [10])
    cache.record_hit(key([1]))
    for _ in range(3):
        cache.insert(key([2]), [20])
    assert cache.evict(1) == [first_to_go]


def test_a_tree_may_be_deeper_than_the_recursion_limit():
    cache, depth = make_cache(), sys.getrecursionlimit() + 100
    cache.insert(key(range(depth)), range(depth))
    for end in reversed(range(1, depth)):
        cache.record_hit(key(range(end)))
    assert cache.match(key(range(depth))).pages == list(range(depth))
    assert cache.evict(depth) == list(reversed(range(depth)))


def test_evicted_nodes_and_namespaces_are_freed():
    def count_nodes():
        gc.collect()
        return sum(type(thing) is Node for thing in gc.get_objects())

    cache = make_cache()
    before = count_nodes()
    for user in range(200):
        cache.insert(key([1, 2, 3], str(user)), range(4 * user, 4 * user + 3))
        cache.insert(key([1, 9], str(user)), [4 * user, 4 * user + 3])
    assert count_nodes() == before + 600
    assert len(cache.evict(800)) == 800
    assert count_nodes() == before


def test_eviction_looks_only_at_the_pages_that_it_takes():
    asked = []
    cache = make_cache(in_use=asked.append)
    for first in range(1000):
        cache.insert(key([first] * 100), range(100 * first, 100 * first + 100))
    assert cache.evict(3) == [97, 98, 99]
    assert set(asked) == {97, 98, 99}


@pytest.mark.parametrize(
    ("given", "name"), [({}, "radix"), ({"disable_radix_cache": True}, "none")]
)
def test_the_switch_chooses_the_cache(given, name):
    assert Setup({"device": "cpu", **given}).choose("cache").name == name


def test_an_unknown_rule_is_refused_with_the_choices():
    with pytest.raises(ConfigurationError, match="lru, lfu"):
        make_cache("fifo")
