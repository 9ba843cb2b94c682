"""Whether a waiting request fits beside the running ones, in every pool."""

from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate
from operator import sub

from graftwork.scheduler.pages import PagePool
from graftwork.scheduler.request import Request
from graftwork.scheduler.reserve import OutputReserve


class Room:
    """Valid while `running`, a live view, changes only by requests that are passed to `add`."""

    def __init__(
        self, pool: PagePool, reserve: OutputReserve, running: Collection[Request]
    ) -> None:
        self._pool = pool
        self._reserve = reserve
        self._running = running
        self._reserved = reserve.pages(running)
        self._sliding_reserved = sum(map(self._sliding_reserve, running)) if pool.sliding else 0

    def add(self, request: Request) -> None:
        self._reserved += self._reserve.pages([request])
        self._sliding_reserved += self._sliding_reserve(request)

    def fits(self, request: Request, prefix: Sequence[int]) -> bool:
        return self._shortfall(request, prefix) <= 0 and (
            self._sliding_shortfall(request, prefix) <= 0
        )

    def shortfalls(
        self, request: Request, prefix: Sequence[int], victims: Sequence[Request]
    ) -> Iterator[float]:
        """The pages that it lacks now, and after each victim in turn is retracted."""
        pairs = zip(victims, self._pool.gains(victims, prefix), strict=True)
        gains = (gain + self._reserve.pages([victim]) for victim, gain in pairs)
        main = accumulate(gains, sub, initial=self._shortfall(request, prefix))
        if not (sliding := self._pool.sliding):
            return main
        pairs = zip(victims, sliding.gains(victims, prefix), strict=True)
        gains = (gain + self._sliding_reserve(victim) for victim, gain in pairs)
        other = accumulate(gains, sub, initial=self._sliding_shortfall(request, prefix))
        return map(max, main, other)

    def _shortfall(self, request: Request, prefix: Sequence[int]) -> float:
        # A request that runs alone always fits, whatever the reserve says.
        reserved = self._reserved + self._reserve.pages([request]) if self._running else 0
        return self._pool.cost(request, prefix) + reserved - self._pool.num_available

    def _sliding_shortfall(self, request: Request, prefix: Sequence[int]) -> float:
        if not (sliding := self._pool.sliding):
            return 0
        reserved = self._sliding_reserved + self._sliding_reserve(request) if self._running else 0
        return sliding.cost(request, prefix) + reserved - sliding.num_available

    def _sliding_reserve(self, request: Request) -> float:
        sliding = self._pool.sliding
        return sliding.reserve(request, self._reserve.pages([request])) if sliding else 0
