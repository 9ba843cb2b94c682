"""Policies that reorder the oldest waiting requests by what the cache holds for them."""

from abc import abstractmethod
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from graftwork.api import PolicyContext, RequestView, SchedulingPolicy

WINDOW = 128
"""How many requests are reordered. Each costs a cache search in every step that admits."""


class Waiter(NamedTuple):
    request: RequestView
    pages: Sequence[int]


class ByCachedPrefix(SchedulingPolicy):
    """Arranges the oldest requests. The others follow in order of arrival."""

    def __init__(self, context: PolicyContext) -> None:
        super().__init__(context)
        # Oldest last, so that an admission shifts no more than the window.
        self._waiting: list[RequestView] = []

    @abstractmethod
    def arrange(self, waiters: list[Waiter]) -> Iterable[Waiter]:
        """All of `waiters`, which come oldest first, in the order to offer them."""

    def add(self, request: RequestView) -> None:
        insort(self._waiting, request, key=_age)

    def remove(self, request: RequestView) -> None:
        del self._waiting[bisect_left(self._waiting, _age(request), key=_age)]

    def candidates(self) -> Iterator[RequestView]:
        oldest_first = reversed(self._waiting)
        window = [
            Waiter(request, self.context.cached_pages(request))
            for request in islice(oldest_first, WINDOW)
        ]
        yield from (waiter.request for waiter in self.arrange(window))
        yield from oldest_first


class LongestPrefixFirst(ByCachedPrefix):
    def arrange(self, waiters: list[Waiter]) -> Iterable[Waiter]:
        return sorted(waiters, key=lambda waiter: -len(waiter.pages))


class HeaviestSubtreeFirst(ByCachedPrefix):
    def arrange(self, waiters: list[Waiter]) -> Iterator[Waiter]:
        subtrees = [waiters] if waiters else []
        while subtrees:
            subtree = subtrees.pop()
            branches, at_fork = _fork(subtree)
            if branches:
                # The sort is stable, so of two equal branches the one with the oldest request wins.
                branches.sort(key=len, reverse=True)
                subtrees += filter(None, [at_fork, *reversed(branches)])
            else:
                yield from at_fork


def _age(request: RequestView) -> int:
    return -request.arrival


def _fork(waiters: list[Waiter]) -> tuple[list[list[Waiter]], list[Waiter]]:
    """Split where the cached prefixes part: the branches, and the waiters that end there."""
    depth = _num_shared([waiter.pages for waiter in waiters])
    by_next_page: defaultdict[int | None, list[Waiter]] = defaultdict(list)
    for waiter in waiters:
        by_next_page[waiter.pages[depth] if depth < len(waiter.pages) else None].append(waiter)
    at_fork = by_next_page.pop(None, [])
    return list(by_next_page.values()), at_fork


def _num_shared(paths: list[Sequence[int]]) -> int:
    # Paths through a tree never meet again once they have parted, so bisection finds the place.
    def have_parted(depth: int) -> bool:
        return any(path[depth] != paths[0][depth] for path in paths)

    return bisect_left(range(min(map(len, paths))), True, key=have_parted)
