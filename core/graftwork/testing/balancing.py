"""The suite for a `Balancer`."""

import random
from collections import Counter
from collections.abc import Iterable

import pytest

from graftwork.api import Arrival, Balancer, BalancerContext, ReplicaLoad
from graftwork.testing.base import Contract

_NUM_REPLICAS = 4
_PROMPT_TOKENS = 200


class BalancerContract(Contract):
    kind = "balancer"

    @pytest.fixture
    def balancer(self) -> Balancer:
        """A new one."""
        context = BalancerContext(num_replicas=_NUM_REPLICAS, page_size=16, pool_tokens=4096)
        balancer: Balancer = self.build(context)
        return balancer

    def _place(
        self, balancer: Balancer, prompts: Iterable[list[int]], ranks: Iterable[int]
    ) -> Counter[int]:
        """How many each of `ranks` gets, if none ends meanwhile."""
        counts = Counter(dict.fromkeys(ranks, 0))
        for prompt in prompts:
            loads = [
                ReplicaLoad(dp_rank=rank, num_requests=count, num_tokens=count * _PROMPT_TOKENS)
                for rank, count in counts.items()
            ]
            chosen = balancer.choose(Arrival(token_ids=prompt), loads)
            assert chosen in counts, "Give the dp_rank of an offered replica, not its index."
            counts[chosen] += 1
        return counts

    @pytest.mark.parametrize("ranks", [(2,), (1, 3), (0, 2, 3)], ids=str)
    def test_only_offered_replicas_are_chosen(
        self, balancer: Balancer, ranks: tuple[int, ...]
    ) -> None:
        prompts = [[first] * _PROMPT_TOKENS for first in range(12)]
        self._place(balancer, prompts, range(_NUM_REPLICAS))
        self._place(balancer, prompts, ranks)

    @pytest.mark.parametrize("shared", [0, _PROMPT_TOKENS - 1])
    def test_a_burst_is_spread_over_all(self, balancer: Balancer, shared: int) -> None:
        draw = random.Random(0).choices
        prompts = ([7] * shared + draw(range(1000), k=_PROMPT_TOKENS - shared) for _ in range(400))
        counts = self._place(balancer, prompts, range(_NUM_REPLICAS))
        assert max(counts.values()) <= 2 * min(counts.values())

    @pytest.mark.parametrize("length", [1, 16, 10000])
    @pytest.mark.parametrize("room", [None, 0, 2**63 - 1])
    def test_any_request_gets_a_replica(
        self, balancer: Balancer, length: int, room: int | None
    ) -> None:
        request = Arrival(
            token_ids=memoryview(bytes(4 * length)).cast("i"),
            namespace=("salt", b"\xff"),
            metadata={"user": None, "": [{}]},
            bootstrap_room=room,
        )
        assert balancer.choose(request, [ReplicaLoad(dp_rank=1), ReplicaLoad(dp_rank=2)]) in (1, 2)
