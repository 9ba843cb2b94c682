"""A cache tier across ranks: the leader's index decides, and each rank moves its own KV."""

from collections import deque
from collections.abc import Collection
from typing import Any

from graftwork.api import CacheTier, TierMover
from graftwork.ranks.channel import Channel
from graftwork.ranks.messages import Transfer
from graftwork.ranks.steps import LeadingSteps


class LeadingMover(TierMover):
    def __init__(self, tier: CacheTier, channel: Channel, steps: LeadingSteps) -> None:
        self._index, self._mover = tier.index, tier.mover
        self._channel = channel
        self._steps = steps
        self._unanswered = deque[int]()
        """For each sending of orders, how many steps came before it."""

    def run(self, orders: Any) -> Any:
        # To ask sooner would be to wait for an earlier stage.
        while self._unanswered and self._unanswered[0] <= self._steps.num_launched:
            self._unanswered.popleft()
            for rank in range(1, self._channel.size):
                self._index.absorb(self._channel.take_report(rank))
        self._channel.send(Transfer(orders))
        self._unanswered.append(self._steps.num_announced)
        return self._mover.run(orders)

    def weights_changed(self, names: Collection[str]) -> None:
        self._mover.weights_changed(names)

    def close(self) -> None:
        self._mover.close()
