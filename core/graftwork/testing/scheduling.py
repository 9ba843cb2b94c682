"""The suite for scheduling policies."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from itertools import islice
from typing import Any, cast

import pytest

from graftwork.api import Capability, PolicyContext, RequestView, SchedulingPolicy
from graftwork.testing.base import Contract


@dataclass(frozen=True, eq=False)
class SampleRequest:
    """A `RequestView` that also says which pages the cache holds for it."""

    arrival: int
    _: KW_ONLY
    urgency: float = 0.0
    max_new_tokens: int = 16
    pages: Sequence[int] = ()
    """Each holds one token of its prompt, which then has one more."""
    metadata: Mapping[str, Any] = field(default_factory=dict)

    @property
    def id(self) -> str:
        return f"request-{self.arrival}"

    @property
    def token_ids(self) -> Sequence[int]:
        return [*self.pages, self.arrival]

    @property
    def num_prompt_tokens(self) -> int:
        return len(self.token_ids)


class PolicyContract(Contract):
    """A policy may hold requests back, but not from an idle engine for `patience` steps."""

    kind = "policy"
    patience = 1000
    """In steps."""

    def make_policy(self, seed: int = 0) -> SchedulingPolicy:
        """A new one, whose `cached_pages` gives the `pages` of a `SampleRequest`."""

        def cached_pages(request: RequestView) -> Sequence[int]:
            return cast(SampleRequest, request).pages

        context = PolicyContext(page_size=1, seed=seed, cached_pages=cached_pages)
        return cast(SchedulingPolicy, self.build(context))

    def make_requests(self, count: int, seed: int = 0) -> list[SampleRequest]:
        """Requests of many lengths whose cached prefixes form a binary tree."""
        rng = random.Random(seed)
        urgencies = [-math.inf, -3, 0, 5, 40] if self.declares(Capability.PRIORITIES) else [0]
        requests = []
        for arrival in range(count):
            leaf = rng.randrange(64, 128)
            pages = [leaf >> (5 - depth) for depth in range(rng.randrange(7))]
            urgency, limit = rng.choice(urgencies), rng.randrange(9)
            request = SampleRequest(arrival, urgency=urgency, max_new_tokens=limit, pages=pages)
            requests.append(request)
        return requests

    def test_it_is_a_policy_and_starts_empty(self) -> None:
        policy = self.make_policy()
        assert isinstance(policy, SchedulingPolicy)
        assert not list(policy.candidates())

    @pytest.mark.parametrize("count", [1, 7, 300])
    def test_every_request_is_admitted_once(self, count: int) -> None:
        requests = self.make_requests(count)
        admitted = self._drain(self._holding(requests), count)
        assert sorted(admitted, key=lambda request: request.arrival) == requests

    def test_reading_the_candidates_removes_none(self) -> None:
        requests = self.make_requests(20)
        policy = self._holding(requests)
        for count in (0, 1, 20):
            list(islice(policy.candidates(), count))
        assert set(self._drain(policy, 20)) == set(requests)

    @pytest.mark.parametrize("seed", range(3))
    def test_only_waiting_requests_are_offered(self, seed: int) -> None:
        """Through arrivals, admissions, aborts and retractions."""
        rng, policy = random.Random(seed), self.make_policy()
        waiting: list[RequestView] = []
        running: list[RequestView] = []
        for request in self.make_requests(200, seed):
            returning = [running.pop()] if running and rng.random() < 0.3 else []
            for newcomer in (request, *returning):
                policy.add(newcomer)
                waiting.append(newcomer)
            if rng.random() < 0.2:
                policy.remove(waiting.pop(rng.randrange(len(waiting))))
            offered = list(islice(policy.candidates(), len(waiting) + 1))
            assert len(set(offered)) == len(offered)
            assert set(offered) <= set(waiting)
            for admitted in offered[: rng.randrange(2)]:
                policy.remove(admitted)
                waiting.remove(admitted)
                running.append(admitted)
        assert set(self._drain(policy, len(waiting))) == set(waiting)

    def test_the_seed_decides_the_order(self) -> None:
        requests = self.make_requests(40)
        first, second = (self._drain(self._holding(requests), 40) for _ in range(2))
        assert first == second

    def test_the_more_urgent_come_first_if_declared(self) -> None:
        if not self.declares(Capability.PRIORITIES):
            pytest.skip("The policy doesn't declare priorities.")
        policy = self._holding(self.make_requests(300))
        urgencies = [request.urgency for request in policy.candidates()]
        assert urgencies == sorted(urgencies, reverse=True)

    @pytest.mark.parametrize("count", [0, 1, 30])
    def test_every_running_request_can_be_a_victim(self, count: int) -> None:
        policy = self._holding(self.make_requests(count))
        running = self._drain(policy, count)
        given = list(running)
        victims = list(policy.victims(given))
        assert len(victims) == count
        assert set(victims) == set(running)
        assert given == running

    @pytest.mark.parametrize("offer", [1, 2, 8192])
    def test_a_grant_is_within_the_offer(self, offer: int) -> None:
        requests = self.make_requests(10)
        policy = self._holding(requests)
        for request in requests:
            assert 1 <= policy.limit_grant(request, offer) <= offer

    def _holding(self, requests: Sequence[RequestView]) -> SchedulingPolicy:
        policy = self.make_policy()
        for request in requests:
            policy.add(request)
        return policy

    def _drain(self, policy: SchedulingPolicy, count: int) -> list[RequestView]:
        """Admit three requests a step, as core would, until `count` have run."""
        admitted: list[RequestView] = []
        idle_steps = 0
        while len(admitted) < count:
            batch = list(islice(policy.candidates(), 3))
            for request in batch:
                policy.remove(request)
            if batch:
                policy.served(batch, [request.num_prompt_tokens for request in batch])
            admitted += batch
            idle_steps = 0 if batch else idle_steps + 1
            assert idle_steps < self.patience, f"{count - len(admitted)} requests never ran."
        assert not list(policy.candidates())
        return admitted
