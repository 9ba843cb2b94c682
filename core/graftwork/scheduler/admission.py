"""The requests that don't run yet, and which of them may start."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Protocol, cast

from graftwork.scheduler.config import SchedulerConfig
from graftwork.scheduler.guards import GuardedPolicy
from graftwork.scheduler.pages import PagePool
from graftwork.scheduler.prerequisite import Prerequisite
from graftwork.scheduler.request import Request
from graftwork.scheduler.reserve import OutputReserve
from graftwork.scheduler.room import Room
from graftwork.transport.messages import Ending, queue_is_full


class _OpenStep(Protocol):
    budget: int
    reading: list[Request]


class Admitter:
    """A request passes each prerequisite, then waits for its turn, a row and room in the pools.

    `running` is a live view of the scheduler's requests.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        pool: PagePool,
        policy: GuardedPolicy,
        running: Collection[Request],
    ) -> None:
        self._config = config
        self._pool = pool
        self._policy = policy
        self.running = running
        self.reserve = OutputReserve(config.conservativeness, pool.page_size)
        self.prerequisites: list[Prerequisite] = []
        self.held: dict[str, Request] = {}
        """Requests that a prerequisite holds, unknown to the policy."""
        self.waiting: dict[str, Request] = {}
        self.free_rows = list(reversed(range(config.max_running_requests)))
        self.blocked: Request | None = None
        """The best waiting request, if the last plan had no room for it."""
        self.last_started: Request | None = None

    @property
    def idle(self) -> bool:
        return not (self.waiting or (self.held and any(p.busy for p in self.prerequisites)))

    @property
    def queued(self) -> list[Request]:
        return [*self.waiting.values(), *self.held.values()]

    def refusal(self, stopped: bool) -> str | None:
        """Why there is no place for one more request, if there is none."""
        limit = self._config.max_queued_requests
        if limit is None:
            return None
        # Requests that the next plans will start are not queuing.
        starting = 0 if self.blocked or stopped else len(self.free_rows)
        is_full = len(self.waiting) + len(self.held) >= starting + limit
        return queue_is_full(limit) if is_full else None

    def prepare(self, request: Request, first: int = 0) -> None:
        if all(prerequisite.prepare(request.spec) for prerequisite in self.prerequisites[first:]):
            self.enqueue(request)
        else:
            self.held[request.id] = request

    def take_prepared(self) -> Iterator[tuple[Request, Ending]]:
        """Move on the requests that are no longer held, and yield those that can't run."""
        for index, prerequisite in enumerate(self.prerequisites):
            for request_id, ending in prerequisite.take_prepared():
                if ending:
                    yield self.held[request_id], ending
                else:
                    self.prepare(self.held.pop(request_id), index + 1)

    def enqueue(self, request: Request) -> None:
        self.waiting[request.id] = request
        self._policy.add(request)

    def hold_again(self, request_id: str) -> None:
        """The last prerequisite takes a waiting request back."""
        request = self.held[request_id] = self.waiting.pop(request_id)
        self._policy.remove(request)
        if request is self.blocked:
            self.blocked = None

    def forget(self, request: Request) -> None:
        """The request has ended, here or while running."""
        for prerequisite in self.prerequisites:
            prerequisite.forget(request.spec)
        self.held.pop(request.id, None)
        if self.waiting.pop(request.id, None):
            self._policy.remove(request)

    def admit(
        self, step: _OpenStep, outranking: Request | None
    ) -> Iterator[tuple[Request, Sequence[int]]]:
        """Each request to start, given a row, and its cached pages. Start it before the next."""
        # With priorities, even a full step must find out who is blocked.
        if not ((self.free_rows and step.budget > 0) or self._config.priority_sign):
            return
        room = Room(self._pool, self.reserve, self.running)
        admitted = []
        for request in cast(Iterable[Request], self._policy.candidates()):
            if outranking and request.urgency <= outranking.urgency:
                break
            prefix = self._pool.cached_prefix(request)
            if not (self.free_rows and room.fits(request, prefix)):
                self.blocked = request
                break
            owed = len(request.token_ids) - len(prefix) * self._pool.page_size
            if step.reading and (1 if self._config.chunked else owed) > step.budget:
                break
            request.row, self.last_started = self.free_rows.pop(), request
            yield self.waiting.pop(request.id), prefix
            room.add(request)
            admitted.append(request)
            if step.budget <= 0:
                break
        for request in admitted:
            self._policy.remove(request)

    def victims(self) -> list[Request]:
        """Those that the blocked request far outranks and must displace, or none if too few."""
        urgent = self.blocked
        if not urgent or urgent.ended or not self._config.priority_sign:
            return []
        threshold = self._config.preemption_threshold
        outranked = [r for r in self.running if urgent.urgency > r.urgency + threshold]
        if not outranked:
            return []
        outranked = list(cast(Iterable[Request], self._policy.victims(outranked)))
        room = Room(self._pool, self.reserve, self.running)
        shortfalls = room.shortfalls(urgent, self._pool.cached_prefix(urgent), outranked)
        for num_victims, shortfall in enumerate(shortfalls):
            if shortfall <= 0 and (num_victims or self.free_rows):
                return outranked[:num_victims]
        return outranked if len(outranked) == len(self.running) else []
