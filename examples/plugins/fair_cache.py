"""A prefix cache that evicts from whoever holds the most pages.

Under plain LRU, one tenant's stream of long documents flushes everybody's system prompts. Here each
`cache_salt` has its own LRU order, and the largest gives up its oldest page first.
"""

import heapq
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import filterfalse, islice

from graftwork.api import CacheContext, CacheKey, PrefixCache, PrefixMatch, Provider, hookimpl

Link = tuple[int | None, bytes]
"""The page before a page, and its own tokens. That stands for the whole prefix."""


@hookimpl
def graftwork_prefix_caches() -> Iterator[Provider]:
    yield Provider("fair_cache", FairCache, summary="Evicts from the salt with the most pages")


@dataclass
class Shelf:
    """The pages of one namespace."""

    pages: dict[Link, int] = field(default_factory=dict)
    by_age: OrderedDict[int, Link] = field(default_factory=OrderedDict)

    def touch(self, pages: Sequence[int]) -> None:
        # Backwards, so that a page is always newer than those that follow it, and outlasts them.
        for page in reversed(pages):
            self.by_age.move_to_end(page)


class FairCache(PrefixCache):
    def __init__(self, context: CacheContext) -> None:
        super().__init__(context)
        self._shelves: dict[str, Shelf] = {}

    def match(self, key: CacheKey) -> PrefixMatch:
        found: list[int] = []
        if shelf := self._shelves.get(key.namespace):
            page = None
            for tokens in self._split(key):
                if (page := shelf.pages.get((page, tokens))) is None:
                    break
                found.append(page)
        return PrefixMatch(found)

    def record_hit(self, key: CacheKey) -> None:
        self._shelves[key.namespace].touch(self.match(key).pages)

    def insert(self, key: CacheKey, pages: Sequence[int]) -> Sequence[int]:
        if not pages:
            return ()
        shelf = self._shelves.setdefault(key.namespace, Shelf())
        path = list(self.match(key).pages)
        adopted = pages[len(path) :]
        for page, tokens in zip(adopted, islice(self._split(key), len(path), None), strict=True):
            link = (path[-1] if path else None, tokens)
            shelf.pages[link], shelf.by_age[page] = page, link
            path.append(page)
        shelf.touch(path)
        return adopted

    def evict(self, count: int) -> Sequence[int]:
        largest = [
            (-len(shelf.pages), namespace, filterfalse(self.context.in_use, shelf.by_age))
            for namespace, shelf in self._shelves.items()
        ]
        heapq.heapify(largest)
        chosen: dict[int, str] = {}
        while largest and len(chosen) < count:
            size, namespace, unused = heapq.heappop(largest)
            if (page := next(unused, None)) is not None:
                chosen[page] = namespace
                heapq.heappush(largest, (size + 1, namespace, unused))
        for page, namespace in chosen.items():
            shelf = self._shelves[namespace]
            del shelf.pages[shelf.by_age.pop(page)]
            if not shelf.pages:
                del self._shelves[namespace]
        return list(chosen)

    def clear(self) -> None:
        self._shelves.clear()

    def _split(self, key: CacheKey) -> Iterator[bytes]:
        ids, size = key.token_ids, self.context.page_size
        return (ids[start : start + size].tobytes() for start in range(0, len(ids), size))
