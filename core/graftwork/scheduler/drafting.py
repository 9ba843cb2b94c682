"""The scheduler's half of speculation: room for drafts, and the tokens that come of them."""

import time
from collections.abc import Callable, Sequence

from graftwork.api import CommittedStep, DraftOffer, DraftPolicy, DraftQuota
from graftwork.scheduler.guards import GuardedDraftPolicy, GuardedPolicy
from graftwork.scheduler.pages import PagePool
from graftwork.scheduler.plan import DraftGrant, DraftRun, StepPlan, StepResult
from graftwork.scheduler.request import Request
from graftwork.transport.messages import DraftTally


class Drafting:
    """A step with drafts only decodes, and is alone in flight.

    Its proposer needs every token before it, and the next plan needs to know how many it accepted.
    Drafts take only spare pages, and only for that step, so they never cause a retraction.
    """

    def __init__(
        self,
        pool: PagePool,
        policy: GuardedPolicy,
        length: DraftPolicy,
        max_queries: int,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._pool = pool
        self._policy = policy
        self._length = GuardedDraftPolicy(length)
        self._max_queries = max_queries
        self._clock = clock
        self._total = DraftTally()
        self._committed_at: float | None = None
        """When the step before was, if it only decoded."""
        self._asked = self._asked_before = False
        """Whether the oldest step in flight was to have drafts, and the one before it."""
        self._turn = 0

    def state(self) -> dict[str, float]:
        return {"avg_spec_accept_length": self._total.accept_length}

    def needs_commit(self, in_flight: StepPlan) -> bool:
        if in_flight.drafts or in_flight.chunks:
            return bool(in_flight.drafts)
        return self._choose(len(in_flight.rows)).length > 0

    def tell_tokens(self, plan: StepPlan, requests: Sequence[Request]) -> None:
        """After drafts, the device holds any one of a row's draws, and the host the right one."""
        plan.token_ids = [
            request.token_ids[position] if position < len(request.token_ids) else -1
            for request, position in zip(requests, plan.positions, strict=True)
        ]

    def grant(self, plan: StepPlan, requests: Sequence[Request]) -> None:
        """Add drafts to a plan whose `rows` are `requests`, while no other is in flight."""
        quota = self._choose(len(requests))
        length, count = quota.length, quota.num_requests
        self._asked = length > 0
        # Where only some may draft, they take turns.
        self._turn += count
        for index in sorted((self._turn + offset) % len(requests) for offset in range(count)):
            request = requests[index]
            if limit := self._find_pages(plan, request, length):
                start, request.num_told = request.num_told, len(request.token_ids)
                untold = request.token_ids[start:].tobytes()
                plan.drafts.append(DraftGrant(index, limit, start, untold))

    def commit(self, plan: StepPlan, requests: Sequence[Request], result: StepResult) -> None:
        """Append the accepted drafts. The token after them is committed as in any step."""
        before, self._committed_at = self._committed_at, None if plan.chunks else self._clock()
        seconds = self._committed_at - before if before and self._committed_at else None
        asked_before, self._asked_before, self._asked = self._asked_before, self._asked, False
        if not (self._asked_before and requests):
            # After drafts, the time includes that of filling the pipeline again.
            seconds = None if asked_before else seconds
            self._length.observe(CommittedStep(num_requests=len(requests), seconds=seconds))
            return
        step = CommittedStep(
            num_requests=len(requests),
            seconds=seconds,
            asked=True,
            length=max((grant.limit for grant in plan.drafts), default=0),
            drafted=[run.num_drafted for run in result.runs],
            accepted=[len(run.token_ids) for run in result.runs],
        )
        self._length.observe(step)
        served = {}
        for grant, run in zip(plan.drafts, result.runs, strict=True):
            if not (request := requests[grant.index]).ended:
                self._accept(request, run)
                if run.token_ids:
                    served[request] = len(run.token_ids)
        if served:
            self._policy.served(list(served), list(served.values()))

    def _choose(self, num_requests: int) -> DraftQuota:
        room = self._max_queries - num_requests
        return self._length.choose(DraftOffer(num_requests=num_requests, room=room))

    def _find_pages(self, plan: StepPlan, request: Request, wanted: int) -> int:
        """For as many as possible of the `wanted` drafts, and say for how many."""
        pool, start = self._pool, request.num_computed
        within_reach = (len(request.pages) + pool.num_available) * pool.page_size
        count = min(wanted, request.max_computed - start, within_reach - start)
        if pool.sliding:
            count = pool.sliding.extend(request, count)
        for page in pool.allocate(max(pool.pages_for(start + count) - len(request.pages), 0)):
            plan.new_pages.append((request.row, len(request.pages), page))
            request.pages.append(page)
        return count

    def _accept(self, request: Request, run: DraftRun) -> None:
        if run.num_drafted:
            tally = DraftTally(1, run.num_drafted, len(run.token_ids))
            self._total += tally
            request.draft_tally = request.draft_tally + tally if request.draft_tally else tally
        request.token_ids.extend(run.token_ids)
        request.logprobs += run.logprobs
        request.num_computed += len(run.token_ids)
        self._pool.trim(request)
