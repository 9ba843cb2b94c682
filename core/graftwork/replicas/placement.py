"""Which replica each live request is on, and so how loaded each replica is."""

import logging
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field

from graftwork.api import Arrival, Balancer, ReplicaLoad, name_failure
from graftwork.transport.messages import Progress, RequestSpec

logger = logging.getLogger("graftwork")

# A prompt's samples arrive back to back, but other callers' requests may come between portions.
_REMEMBERED_FAMILIES = 2**16


@dataclass
class _Share:
    tokens: dict[str, int] = field(default_factory=dict)
    """By request."""
    total: int = 0


class Placement:
    def __init__(self, balancer: Balancer, ranks: Iterable[int]) -> None:
        self._balancer = balancer
        self._shares = {rank: _Share() for rank in ranks}
        self._families: OrderedDict[str, int] = OrderedDict()
        self._has_failed = False

    def place(self, spec: RequestSpec) -> int | None:
        """None if it is pinned to a replica that has stopped."""
        if spec.dp_rank is not None and spec.dp_rank not in self._shares:
            return None
        rank = self._families.get(spec.family, -1)
        if rank not in self._shares:
            rank = self._choose(spec)
            if spec.family:
                self._families[spec.family] = rank
                if len(self._families) > _REMEMBERED_FAMILIES:
                    self._families.popitem(last=False)
        share = self._shares[rank]
        share.tokens[spec.id] = length = len(spec.token_ids) // 4
        share.total += length
        return rank

    def advance(self, rank: int, reports: Iterable[Progress]) -> None:
        share = self._shares[rank]
        for report in reports:
            if report.ending:
                share.total -= share.tokens.pop(report.id)
            else:
                share.tokens[report.id] += len(report.token_ids)
                share.total += len(report.token_ids)

    def among(self, rank: int, ids: Iterable[str]) -> list[str]:
        """Those that are live on this replica."""
        live = self._shares[rank].tokens
        return [id_ for id_ in ids if id_ in live]

    def remove(self, rank: int) -> list[str]:
        """Place no more on this replica. Returns the requests that it had."""
        return list(self._shares.pop(rank).tokens)

    def _choose(self, spec: RequestSpec) -> int:
        loads = [
            ReplicaLoad(dp_rank=rank, num_requests=len(share.tokens), num_tokens=share.total)
            for rank, share in self._shares.items()
            if spec.dp_rank in (None, rank)
        ]
        arrival = Arrival(
            token_ids=memoryview(spec.token_ids).cast("i"),
            namespace=(spec.cache_namespace, spec.adapter, *(one.digest for one in spec.images)),
            metadata=spec.metadata,
            bootstrap_room=spec.bootstrap_room,
        )
        try:
            chosen = self._balancer.choose(arrival, loads)
            return {load.dp_rank: load for load in loads}[chosen].dp_rank
        except Exception as error:
            if not self._has_failed:
                message = "The balancer chose no offered replica: %s. Repeats are not logged."
                logger.exception(message, name_failure(error))
            self._has_failed = True
            return min(loads, key=lambda load: load.num_requests).dp_rank
