"""Ways to choose a replica that ignore the cache."""

from collections.abc import Sequence

from graftwork.api import Arrival, Balancer, ReplicaLoad


class RoundRobin(Balancer):
    _last = -1

    def choose(self, request: Arrival, replicas: Sequence[ReplicaLoad]) -> int:
        if len(replicas) == 1:  # A pinned request takes nobody's turn.
            return replicas[0].dp_rank
        chosen = min(replicas, key=lambda r: (self.cost(r), r.dp_rank <= self._last, r.dp_rank))
        self._last = chosen.dp_rank
        return chosen.dp_rank

    def cost(self, replica: ReplicaLoad) -> int:
        """The replicas for which this is lowest take turns."""
        return 0


class FewestRequests(RoundRobin):
    def cost(self, replica: ReplicaLoad) -> int:
        return replica.num_requests


class FewestTokens(RoundRobin):
    def cost(self, replica: ReplicaLoad) -> int:
        return replica.num_tokens


class FollowRoom(RoundRobin):
    def choose(self, request: Arrival, replicas: Sequence[ReplicaLoad]) -> int:
        if request.bootstrap_room is not None:
            rank = request.bootstrap_room % self.context.num_replicas
            if any(replica.dp_rank == rank for replica in replicas):
                return rank
        return super().choose(request, replicas)
