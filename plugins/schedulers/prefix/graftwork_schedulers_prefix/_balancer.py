"""Sends a prompt where its prefix went before, within a bound on how uneven the load may get."""

import itertools
from collections import OrderedDict
from collections.abc import Sequence

from graftwork.api import Arrival, Balancer, BalancerContext, ReplicaLoad

_MIN_BLOCK_TOKENS = 32
# A replica is passed over once it has this many times the requests of the idlest, and so many more.
_LOAD_RATIO, _LOAD_SLACK = 1.25, 2
# A smaller part of the prompt, such as a chat template's opening, isn't worth any imbalance.
_WORTHWHILE_SHARE = 0.25


class PrefixAware(Balancer):
    """It guesses each cache's contents from what it sent there. A wrong guess costs only time."""

    def __init__(self, context: BalancerContext) -> None:
        super().__init__(context)
        self._block_tokens = -(-_MIN_BLOCK_TOKENS // context.page_size) * context.page_size
        self._capacity = context.pool_tokens // self._block_tokens
        self._seen = [OrderedDict[int, None]() for _ in range(context.num_replicas)]
        self._turns = itertools.count(1)
        self._last_turn = [0] * context.num_replicas

    def choose(self, request: Arrival, replicas: Sequence[ReplicaLoad]) -> int:
        blocks = self._blocks(request)
        bound = min(replica.num_requests for replica in replicas) * _LOAD_RATIO + _LOAD_SLACK

        def cost(replica: ReplicaLoad) -> tuple[int, int, int]:
            seen = self._seen[replica.dp_rank]
            hits = len(list(itertools.takewhile(seen.__contains__, blocks)))
            saved = hits if hits >= len(blocks) * _WORTHWHILE_SHARE else 0
            return -saved, replica.num_requests, self._last_turn[replica.dp_rank]

        rank = min((r for r in replicas if r.num_requests <= bound), key=cost).dp_rank
        self._last_turn[rank] = next(self._turns)
        self._remember(self._seen[rank], blocks)
        return rank

    def _blocks(self, request: Arrival) -> list[int]:
        """A hash for each whole block, which covers all that precedes it too."""
        ids, size = request.token_ids, self._block_tokens
        blocks, chained = [], hash(request.namespace)
        for end in range(size, len(ids) + 1, size):
            chained = hash((chained, *ids[end - size : end]))
            blocks.append(chained)
        return blocks

    def _remember(self, seen: OrderedDict[int, None], blocks: list[int]) -> None:
        for block in reversed(blocks):  # A cache too gives up a prompt's end before its start.
            seen[block] = None
            seen.move_to_end(block)
        while len(seen) > self._capacity:
            seen.popitem(last=False)
