"""The prefix cache: a tree for finding pages, and a queue of its leaves for evicting them."""

import itertools
from collections.abc import Sequence

from graftwork.api import CacheContext, CacheKey, PrefixCache, PrefixMatch
from graftwork_cache_radix._eviction import RULES, LeafQueue
from graftwork_cache_radix._tree import Node, Tree


class RadixCache(PrefixCache):
    def __init__(self, context: CacheContext) -> None:
        super().__init__(context)
        self._clock = itertools.count(1)
        self.clear()

    def match(self, key: CacheKey) -> PrefixMatch:
        pages: list[int] = []
        for node, count in self._tree.walk(key):
            pages += node.pages[:count]
        return PrefixMatch(pages)

    def record_hit(self, key: CacheKey) -> None:
        self._touch(self._tree.carve(key), hits=1)

    def insert(self, key: CacheKey, pages: Sequence[int]) -> Sequence[int]:
        # An insert is no hit: a prompt read in many chunks would count many times.
        path = self._tree.carve(key)
        leaf = self._tree.grow(path, key, pages)
        if leaf is None:
            self._touch(path)
            return ()
        self._touch([*path, leaf])
        self._leaves.add(leaf)
        return leaf.pages.copy()

    def evict(self, count: int) -> Sequence[int]:
        self._leaves.recheck_busy()
        evicted: list[int] = []
        while len(evicted) < count and (leaf := self._leaves.pop()):
            evicted += self._trim(leaf, count - len(evicted))
        return evicted

    def clear(self) -> None:
        self._tree = Tree(self.context.page_size)
        worth = RULES[self.context.options.radix_eviction_policy]
        self._leaves = LeafQueue(worth, self.context.in_use)

    def _touch(self, path: Sequence[Node], hits: int = 0) -> None:
        now = next(self._clock)
        for node in path:
            node.last_used = now
            node.hits += hits

    def _trim(self, leaf: Node, count: int) -> list[int]:
        """Cut up to `count` unused pages off the end of `leaf`, and queue the new leaf."""
        keep = len(leaf.pages)
        least = max(keep - count, 0)
        while keep > least and not self.context.in_use(leaf.pages[keep - 1]):
            keep -= 1
        cut = self._tree.trim(leaf, keep)
        end = leaf if keep else leaf.parent
        if end and end is not self._tree.root and not end.children:
            self._leaves.add(end)
        return cut
