"""A scheduling policy that shares the engine between tenants, by the tokens computed for each.

A request's tenant is its `metadata["tenant"]`. The tenant that has been served least goes next, so
one that sends a thousand requests at once delays no other by more than its share.
"""

import heapq
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from graftwork.api import (
    ConfigurationError,
    PolicyContext,
    Provider,
    RequestView,
    SchedulingPolicy,
    hookimpl,
    option,
)

# Callers choose the names, so there may be any number.
MAX_ACCOUNTS = 10_000


@dataclass(frozen=True)
class FairShareOptions:
    """Fair scheduling."""

    tenant_weights: dict[str, float] | None = option(
        None, 'Each tenant\'s share, such as {"paid": 3}. One that is not listed has 1.'
    )

    def __post_init__(self) -> None:
        if not all(weight > 0 for weight in (self.tenant_weights or {}).values()):
            raise ConfigurationError("Each of tenant_weights must be above zero.")


@hookimpl
def graftwork_scheduling_policies() -> Iterator[Provider]:
    yield Provider(
        "fair_share",
        FairShare,
        summary="The tenant that has been served least goes next",
        options=FairShareOptions,
    )


class FairShare(SchedulingPolicy):
    def __init__(self, context: PolicyContext) -> None:
        super().__init__(context)
        self._weights: dict[str, float] = context.options.tenant_weights or {}
        self._queues: dict[str, dict[RequestView, None]] = {}
        self._spent = OrderedDict[str, float]()
        """Tokens divided by weight. The tenant that was charged longest ago comes first."""
        self._floor = 0.0
        """The least that a waiting tenant has spent. Nobody saves up credit by staying away."""

    def add(self, request: RequestView) -> None:
        self._queues.setdefault(tenant_of(request), {})[request] = None

    def remove(self, request: RequestView) -> None:
        tenant = tenant_of(request)
        del self._queues[tenant][request]
        if not self._queues[tenant]:
            del self._queues[tenant]

    def candidates(self) -> Iterator[RequestView]:
        turns = [
            (self._account(tenant), next(iter(queue)).arrival, tenant, iter(queue))
            for tenant, queue in self._queues.items()
        ]
        heapq.heapify(turns)
        if turns:
            self._floor = turns[0][0]
        while turns:
            spent, arrival, tenant, queue = heapq.heappop(turns)
            if request := next(queue, None):
                yield request
                # `served` comes only after the step is planned. Without this estimate, one tenant
                # would take every place in it.
                spent += self._cost(tenant, len(request.token_ids))
                heapq.heappush(turns, (spent, arrival, tenant, queue))

    def served(self, requests: Sequence[RequestView], num_tokens: Sequence[int]) -> None:
        for request, count in zip(requests, num_tokens, strict=True):
            tenant = tenant_of(request)
            self._spent[tenant] = self._account(tenant) + self._cost(tenant, count)
            self._spent.move_to_end(tenant)
        while len(self._spent) > MAX_ACCOUNTS:
            self._spent.popitem(last=False)

    def victims(self, running: Sequence[RequestView]) -> Iterable[RequestView]:
        """When KV runs out, the newest requests of the tenant that has had most give way."""
        return sorted(running, key=lambda r: (self._account(tenant_of(r)), r.arrival), reverse=True)

    def _account(self, tenant: str) -> float:
        return max(self._spent.get(tenant, 0.0), self._floor)

    def _cost(self, tenant: str, num_tokens: int) -> float:
        return num_tokens / self._weights.get(tenant, 1.0)


def tenant_of(request: RequestView) -> str:
    # Metadata is any JSON that the caller sent.
    return str(request.metadata.get("tenant", ""))
