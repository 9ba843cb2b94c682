"""How many tokens to draft, from how many were accepted of late and what that cost."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median_low

from graftwork.scheduler.plan import DraftRun

_DECAY = 0.93
"""What is left of an observed acceptance after one step."""
_MIN_SAMPLES = 2
"""A size's first step may also compile or record."""
_PLAIN_TIME_STEPS = 128
_PRICE_STEPS = 512
_LEAST_PRICE = 0.1
_MARGIN = 1.03
_PROBED_REQUESTS = 4
_FIRST_PROBE_STEPS, _MOST_PROBE_STEPS = 8, 64
_TOLERATED_WASTE = 0.02


@dataclass
class _Samples:
    values: deque[float] = field(default_factory=lambda: deque(maxlen=7))
    step: int = 0

    def add(self, value: float, step: int, lifetime: int) -> None:
        if step - self.step > lifetime:
            self.values.clear()
        self.values.append(value)
        self.step = step

    def typical(self, step: int, lifetime: int) -> float | None:
        known = len(self.values) >= _MIN_SAMPLES and step - self.step <= lifetime
        return median_low(self.values) if known else None


@dataclass
class _Costs:
    """Those of batches of about one size."""

    plain_seconds: _Samples = field(default_factory=_Samples)
    prices: dict[int, _Samples] = field(default_factory=lambda: defaultdict(_Samples))
    """By length: the plain steps that it adds if every request drafts. At 0: if none does."""


class DraftLength:
    """Always the same."""

    def __init__(self, most: int) -> None:
        self.most = most

    def choose(self, num_requests: int, room: int) -> tuple[int, int]:
        """The length for a step with `room` for so many drafts, and how many requests get it."""
        count = min(num_requests, room)
        return min(self.most, room // count) if count else 0, count

    def observe_plain(self, num_requests: int, seconds: float | None) -> None:
        """A step without drafts has been committed. `seconds` is None where it says nothing."""

    def observe(
        self, num_requests: int, length: int, runs: Sequence[DraftRun], seconds: float | None
    ) -> None:
        """The same for a step in which each of `runs` was granted up to `length` drafts."""


class AdaptiveLength(DraftLength):
    """The one with the most tokens a second. If that is none, a few requests draft now and then."""

    def __init__(self, most: int) -> None:
        super().__init__(most)
        self._costs: dict[int, _Costs] = defaultdict(_Costs)
        self._hits, self._trials = [1.0] + [0.0] * (most - 1), [1.0] + [0.0] * (most - 1)
        """By depth, among the chains that were accepted up to there."""
        self._step = self._counted_at = self._rest_until = self._next_probe = 0
        self._probe_steps = _FIRST_PROBE_STEPS
        self._unprofitable: _Costs | None = None

    def choose(self, num_requests: int, room: int) -> tuple[int, int]:
        costs = self._costs_of(num_requests)
        is_waiting = self._step < self._next_probe
        if self._step < self._rest_until or (is_waiting and costs is self._unprofitable):
            return 0, 0
        longest, count = super().choose(num_requests, room)
        if not count or costs.plain_seconds.typical(self._step, _PLAIN_TIME_STEPS) is None:
            return 0, 0
        if length := self._best(costs, longest):
            self._unprofitable, self._probe_steps = None, _FIRST_PROBE_STEPS
            return length, count
        self._unprofitable = costs
        return (0, 0) if is_waiting else (1, min(count, _PROBED_REQUESTS))

    def observe_plain(self, num_requests: int, seconds: float | None) -> None:
        self._step += 1
        if seconds:
            self._costs_of(num_requests).plain_seconds.add(seconds, self._step, _PLAIN_TIME_STEPS)

    def observe(
        self, num_requests: int, length: int, runs: Sequence[DraftRun], seconds: float | None
    ) -> None:
        self._step += 1
        costs, drafted = self._costs_of(num_requests), [run for run in runs if run.num_drafted]
        plain = costs.plain_seconds.typical(self._step, _PLAIN_TIME_STEPS)
        extra = seconds / plain - 1 if seconds and plain else None
        if not drafted:
            self._rest(costs.prices[0], extra, most_steps=min(3 * num_requests, _MOST_PROBE_STEPS))
            return
        if extra is not None and (not self._unprofitable or len(runs) == num_requests):
            price = extra * num_requests / len(drafted)
            costs.prices[length].add(price, self._step, _PRICE_STEPS)
        self._count(length, drafted)
        if self._unprofitable:
            self._probe_steps = min(2 * self._probe_steps, _MOST_PROBE_STEPS)
        self._next_probe, self._unprofitable = self._step + self._probe_steps, None

    def _rest(self, prices: _Samples, extra: float | None, most_steps: int) -> None:
        """Even asking for drafts in vain may cost time, so ask less often where it does."""
        if extra is not None:
            prices.add(extra, self._step, _PRICE_STEPS)
        waste = prices.typical(self._step, _PRICE_STEPS) or 0
        self._rest_until = self._step + min(int(waste / _TOLERATED_WASTE), most_steps)

    def _count(self, length: int, runs: Sequence[DraftRun]) -> None:
        kept, self._counted_at = _DECAY ** (self._step - self._counted_at), self._step
        accepted = [len(run.token_ids) for run in runs]
        for depth in range(self.most):
            self._hits[depth] *= kept
            self._trials[depth] *= kept
            if depth < length:
                self._hits[depth] += sum(count > depth for count in accepted)
                self._trials[depth] += sum(count >= depth for count in accepted)

    def _best(self, costs: _Costs, longest: int) -> int:
        known = {
            length: price
            for length, samples in costs.prices.items()
            if length and (price := samples.typical(self._step, _PRICE_STEPS)) is not None
        }
        best, best_speed = 0, _MARGIN
        tokens, reach, rate = 1.0, 1.0, self._hits[0] / self._trials[0]
        for depth in range(longest):
            # With little evidence, a depth is taken to do as well as the one before.
            rate = (self._hits[depth] + rate) / (self._trials[depth] + 1)
            reach *= rate
            tokens += reach
            # An unknown price is taken at the least that it can be, so that it gets measured.
            length = depth + 1
            bounds = (price * min(1, length / other) for other, price in known.items())
            price = known[length] if length in known else max(bounds, default=0)
            if (speed := tokens / (1 + max(price, _LEAST_PRICE))) > best_speed:
                best, best_speed = length, speed
        return best

    def _costs_of(self, num_requests: int) -> _Costs:
        return self._costs[int(3 * math.log2(num_requests))]
