"""How many tokens to draft, from how many were accepted of late and what that cost."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median_low

from graftwork.api import CommittedStep, DraftOffer, DraftPolicy, DraftPolicyContext, DraftQuota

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
_NO_DRAFTS = DraftQuota(length=0, num_requests=0)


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


class FixedLength(DraftPolicy):
    def choose(self, offer: DraftOffer) -> DraftQuota:
        count = min(offer.num_requests, offer.room)
        length = min(self.context.max_drafts, offer.room // count) if count else 0
        return DraftQuota(length=length, num_requests=count)


class AdaptiveLength(FixedLength):
    """The one with the most tokens a second. If that is none, a few requests draft now and then."""

    def __init__(self, context: DraftPolicyContext) -> None:
        super().__init__(context)
        most = context.max_drafts
        self._costs: dict[int, _Costs] = defaultdict(_Costs)
        self._hits, self._trials = [1.0] + [0.0] * (most - 1), [1.0] + [0.0] * (most - 1)
        """By depth, among the chains that were accepted up to there."""
        self._step = self._counted_at = self._rest_until = self._next_probe = 0
        self._probe_steps = _FIRST_PROBE_STEPS
        self._unprofitable: _Costs | None = None

    def choose(self, offer: DraftOffer) -> DraftQuota:
        costs = self._costs_of(offer.num_requests)
        is_waiting = self._step < self._next_probe
        if self._step < self._rest_until or (is_waiting and costs is self._unprofitable):
            return _NO_DRAFTS
        most = super().choose(offer)
        count = most.num_requests
        if not count or costs.plain_seconds.typical(self._step, _PLAIN_TIME_STEPS) is None:
            return _NO_DRAFTS
        if length := self._best(costs, most.length):
            self._unprofitable, self._probe_steps = None, _FIRST_PROBE_STEPS
            return DraftQuota(length=length, num_requests=count)
        self._unprofitable = costs
        if is_waiting:
            return _NO_DRAFTS
        return DraftQuota(length=1, num_requests=min(count, _PROBED_REQUESTS))

    def observe(self, step: CommittedStep) -> None:
        self._step += 1
        if step.asked:
            self._observe_drafts(step)
        elif step.seconds:
            plain = self._costs_of(step.num_requests).plain_seconds
            plain.add(step.seconds, self._step, _PLAIN_TIME_STEPS)

    def _observe_drafts(self, step: CommittedStep) -> None:
        num_requests, costs = step.num_requests, self._costs_of(step.num_requests)
        accepted = [n for n, drafted in zip(step.accepted, step.drafted, strict=True) if drafted]
        plain = costs.plain_seconds.typical(self._step, _PLAIN_TIME_STEPS)
        extra = step.seconds / plain - 1 if step.seconds and plain else None
        if not accepted:
            self._rest(costs.prices[0], extra, most_steps=min(3 * num_requests, _MOST_PROBE_STEPS))
            return
        if extra is not None and (not self._unprofitable or len(step.drafted) == num_requests):
            price = extra * num_requests / len(accepted)
            costs.prices[step.length].add(price, self._step, _PRICE_STEPS)
        self._count(step.length, accepted)
        if self._unprofitable:
            self._probe_steps = min(2 * self._probe_steps, _MOST_PROBE_STEPS)
        self._next_probe, self._unprofitable = self._step + self._probe_steps, None

    def _rest(self, prices: _Samples, extra: float | None, most_steps: int) -> None:
        """Even asking for drafts in vain may cost time, so ask less often where it does."""
        if extra is not None:
            prices.add(extra, self._step, _PRICE_STEPS)
        waste = prices.typical(self._step, _PRICE_STEPS) or 0
        self._rest_until = self._step + min(int(waste / _TOLERATED_WASTE), most_steps)

    def _count(self, length: int, accepted: Sequence[int]) -> None:
        kept, self._counted_at = _DECAY ** (self._step - self._counted_at), self._step
        for depth in range(self.context.max_drafts):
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
