"""Keeps the loops of replicas that share experts in step, for DP attention.

Each turn of a loop takes messages and then plans. The leaders confer before the one and after the
other, so all handle a call in the same turn, and all have a plan if any has one. Their queues of
plans are therefore alike, and each stage of a pipeline gets a step in the same turn everywhere.
"""

from collections import deque
from collections.abc import Callable

from graftwork.ranks.channel import Channel
from graftwork.runner.replay import Replayer, bucket
from graftwork.runner.stages import Stages
from graftwork.scheduler import Scheduler
from graftwork.scheduler.plan import StepPlan
from graftwork.transport.link import Link
from graftwork.transport.messages import FromLoop, ToLoop

_FOR_EVER = 2**62


class Partners:
    """The loop's link. The dispatcher sends each partner as many messages, some of them empty."""

    def __init__(self, link: Link[FromLoop, ToLoop], leaders: Channel) -> None:
        self._link = link
        self._leaders = leaders
        self._inbox = deque[ToLoop]()
        self.all_at_rest = False
        """As of this turn's plans, and false before them."""

    def send(self, message: FromLoop) -> None:
        self._link.send(message)

    def close(self) -> None:
        self._link.close()

    def receive(self, timeout: float | None) -> list[ToLoop]:
        """Those that have reached every partner. It waits only if all of them would."""
        self.all_at_rest = False
        self._inbox += self._link.receive(0)
        patience = _FOR_EVER if timeout is None else round(timeout * 1e6)
        count, patience = self._leaders.least([len(self._inbox), patience])
        if patience and not count:
            if not self._inbox:
                self._inbox += self._link.receive(None if patience == _FOR_EVER else patience / 1e6)
            [count] = self._leaders.least([len(self._inbox)])
        return [self._inbox.popleft() for _ in range(count)]

    def attach(self, scheduler: Scheduler, stages: Stages, replayer: Replayer) -> None:
        plan_own: Callable[[], StepPlan | None] = stages.plan

        def plan_together() -> StepPlan | None:
            own = plan_own() or StepPlan()
            most = own.num_tokens + sum(grant.limit for grant in own.drafts)
            negated, all_decode, at_rest = self._leaders.least(
                [-most, not own.chunks, scheduler.at_rest]
            )
            self.all_at_rest = bool(at_rest)
            if not (most := -negated):
                return None
            sizes = replayer.decode_sizes if all_decode else replayer.mixed_sizes
            own.common_size = bucket(sizes, most) or most
            return own

        stages.plan = plan_together
