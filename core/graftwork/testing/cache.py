"""The suite for prefix caches."""

import itertools
import random
from array import array
from collections.abc import Sequence

import pytest

from graftwork.api import CacheContext, CacheKey, PrefixCache
from graftwork.testing.base import Contract

Prefix = tuple[str, tuple[int, ...]]
"""A namespace, and one number for the contents of each page."""


class CheckedCache:
    """Plays core's part, and checks each answer against a ledger of the adopted pages."""

    def __init__(self, suite: Contract, page_size: int) -> None:
        self.page_size = page_size
        self.held: list[Sequence[int]] = []
        self.ledger: dict[Prefix, int] = {}
        self._new_pages = itertools.count()
        context = CacheContext(page_size=page_size, in_use=self._in_use)
        self.cache: PrefixCache = suite.build(context)

    def key(self, contents: Sequence[int], namespace: str = "") -> CacheKey:
        # Pages differ only in their last token, and only above its lowest two bytes.
        pages = ([7] * (self.page_size - 1) + [content << 16] for content in contents)
        return CacheKey(array("i", itertools.chain.from_iterable(pages)), namespace)

    def match(self, contents: Sequence[int], namespace: str = "") -> list[int]:
        pages = list(self.cache.match(self.key(contents, namespace)).pages)
        known = itertools.takewhile(self.ledger.__contains__, _prefixes(contents, namespace))
        assert pages == [self.ledger[prefix] for prefix in known]
        return pages

    def hold(self, contents: Sequence[int], namespace: str = "") -> None:
        if pages := self.match(contents, namespace):
            self.cache.record_hit(self.key(contents[: len(pages)], namespace))
            self.held.append(pages)

    def insert(self, contents: Sequence[int], namespace: str = "", *, reuse: bool = True) -> None:
        """Without `reuse`, offer copies of the pages that are indexed already."""
        pages = self.match(contents, namespace) if reuse else []
        pages += itertools.islice(self._new_pages, len(contents) - len(pages))
        offered = list(pages)
        adopted = list(self.cache.insert(self.key(contents, namespace), offered))
        assert offered == pages
        offered.clear()  # The list stays core's, so the cache must not depend on it.
        prefixes = dict(zip(pages, _prefixes(contents, namespace), strict=True))
        for page in adopted:
            assert prefixes[page] not in self.ledger, "A page was adopted for indexed tokens."
            self.ledger[prefixes[page]] = page
        self._check_no_gaps()
        self.match(contents, namespace)

    def evict(self, count: int) -> list[int]:
        unused = {page for page in self.ledger.values() if not self._in_use(page)}
        evicted = list(self.cache.evict(count))
        assert len(set(evicted)) == len(evicted), "A page was given up twice."
        assert set(evicted) <= unused, "A page was given up that is in use or not the cache's."
        assert len(evicted) >= min(count, len(unused))
        self.ledger = {key: page for key, page in self.ledger.items() if page not in evicted}
        self._check_no_gaps()
        return evicted

    def clear(self) -> None:
        self.cache.clear()
        self.ledger.clear()

    def _in_use(self, page: int) -> bool:
        return any(page in pages for pages in self.held)

    def _check_no_gaps(self) -> None:
        for namespace, contents in self.ledger:
            assert len(contents) == 1 or (namespace, contents[:-1]) in self.ledger


def _prefixes(contents: Sequence[int], namespace: str) -> list[Prefix]:
    return [(namespace, tuple(contents[: end + 1])) for end in range(len(contents))]


class CacheContract(Contract):
    """A cache may decline any page. It must answer for those it adopts until it gives them up."""

    kind = "cache"

    @pytest.fixture(params=[1, 4, 16], ids="page_size={}".format)
    def checked(self, request: pytest.FixtureRequest) -> CheckedCache:
        return CheckedCache(self, request.param)

    def test_it_is_a_cache_and_starts_empty(self, checked: CheckedCache) -> None:
        assert isinstance(checked.cache, PrefixCache)
        assert not checked.match([1, 2])
        assert not checked.evict(5)

    def test_an_empty_key_changes_nothing(self, checked: CheckedCache) -> None:
        checked.insert([1, 2])
        checked.insert([])
        assert not checked.match([])

    def test_a_match_ends_where_the_keys_part(self, checked: CheckedCache) -> None:
        checked.insert([1, 2, 3, 4])
        pages = checked.match([1, 2, 3, 4, 5])
        assert checked.match([1, 2, 9, 4]) == pages[:2]
        assert checked.match([1, 2, 3]) == pages[:3]
        assert not checked.match([2, 3, 4])

    def test_indexed_pages_are_not_replaced(self, checked: CheckedCache) -> None:
        checked.insert([1, 2, 3])
        pages = checked.match([1, 2, 3])
        checked.insert([1, 2, 3, 4], reuse=False)
        assert checked.match([1, 2, 3, 4])[: len(pages)] == pages

    def test_namespaces_share_nothing(self, checked: CheckedCache) -> None:
        checked.insert([1, 2], "a")
        assert not checked.match([1, 2])
        checked.insert([1, 2], "b")
        assert not set(checked.match([1, 2], "a")) & set(checked.match([1, 2], "b"))

    def test_pages_in_use_stay_until_they_are_let_go(self, checked: CheckedCache) -> None:
        checked.insert([1, 2, 3, 4])
        pages = checked.match([1, 2, 3, 4])
        checked.hold([1, 2])
        assert set(checked.evict(99)) == set(pages[2:])
        checked.held.clear()
        assert set(checked.evict(99)) == set(pages[:2])

    def test_clear_forgets_pages_in_use_too(self, checked: CheckedCache) -> None:
        checked.insert([1, 2, 3])
        checked.hold([1, 2])
        checked.clear()
        assert not checked.match([1, 2, 3])
        checked.held.clear()
        assert not checked.evict(99)

    def test_a_match_leaves_the_order_of_eviction(self, checked: CheckedCache) -> None:
        searched = CheckedCache(self, checked.page_size)
        for first in range(6):
            checked.insert([first, 1, 2])
            searched.insert([first, 1, 2])
        for first in (0, 0, 3, 5):
            searched.match([first, 1, 2])
            searched.match([first, 1])
        for _ in range(9):
            assert searched.evict(2) == checked.evict(2)

    @pytest.mark.parametrize("seed", range(4))
    def test_random_use_loses_no_page(self, checked: CheckedCache, seed: int) -> None:
        rng = random.Random(seed)
        for _ in range(400):
            contents = rng.choices([0, 1, 2], weights=[6, 1, 1], k=rng.randint(1, 10))
            namespace = rng.choice(["", "", "other"])
            action = rng.random()
            if action < 0.4:
                checked.insert(contents, namespace, reuse=rng.random() < 0.7)
            elif action < 0.55:
                checked.hold(contents, namespace)
            elif action < 0.75 and checked.held:
                checked.held.pop(rng.randrange(len(checked.held)))
            elif action < 0.99:
                checked.evict(rng.randint(1, 8))
            else:
                checked.clear()
            checked.match(contents, namespace)
        checked.held.clear()
        checked.evict(len(checked.ledger) + 1)
        assert not checked.ledger
