"""Queues whose head costs the same to read however many requests wait behind it."""

import random
from abc import abstractmethod
from bisect import bisect_left, insort
from collections.abc import Iterator

from graftwork.api import PolicyContext, RequestView, SchedulingPolicy


class ByScore(SchedulingPolicy):
    """Offers the request with the highest score first."""

    def __init__(self, context: PolicyContext) -> None:
        super().__init__(context)
        # Best last, so that an admission shifts nothing.
        self._waiting: list[RequestView] = []

    @abstractmethod
    def score(self, request: RequestView) -> tuple[float, ...]:
        """Unique to the request, and constant while it waits."""

    def add(self, request: RequestView) -> None:
        insort(self._waiting, request, key=self.score)

    def remove(self, request: RequestView) -> None:
        del self._waiting[bisect_left(self._waiting, self.score(request), key=self.score)]

    def candidates(self) -> Iterator[RequestView]:
        return reversed(self._waiting)


class FirstComeFirstServed(ByScore):
    def score(self, request: RequestView) -> tuple[float, ...]:
        return request.urgency, -request.arrival


class LongestOutputFirst(ByScore):
    def score(self, request: RequestView) -> tuple[float, ...]:
        return request.urgency, request.max_new_tokens, -request.arrival


class Shuffled(SchedulingPolicy):
    """Draws a new order for each step."""

    def __init__(self, context: PolicyContext) -> None:
        super().__init__(context)
        self._random = random.Random(context.seed)
        self._waiting: list[RequestView] = []
        self._places: dict[RequestView, int] = {}

    def add(self, request: RequestView) -> None:
        self._places[request] = len(self._waiting)
        self._waiting.append(request)

    def remove(self, request: RequestView) -> None:
        self._swap(self._places[request], len(self._waiting) - 1)
        del self._places[self._waiting.pop()]

    def candidates(self) -> Iterator[RequestView]:
        # A Fisher-Yates shuffle that goes only as far as it is read.
        for place in range(len(self._waiting)):
            self._swap(place, self._random.randrange(place, len(self._waiting)))
            yield self._waiting[place]

    def _swap(self, here: int, there: int) -> None:
        first, second = self._waiting[here], self._waiting[there]
        self._waiting[here], self._waiting[there] = second, first
        self._places[first], self._places[second] = there, here
