"""Plans steps and commits their results."""

import logging
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Protocol, cast

from graftwork.api import DraftPolicy, LoraBackend, SchedulingPolicy, name_failure
from graftwork.scheduler.adapters import AdapterNames, AdapterSlots
from graftwork.scheduler.admission import Admitter
from graftwork.scheduler.config import SchedulerConfig
from graftwork.scheduler.drafting import Drafting
from graftwork.scheduler.gate import Gate
from graftwork.scheduler.guards import GuardedPolicy
from graftwork.scheduler.micro_batches import MicroBatches
from graftwork.scheduler.pages import PagePool
from graftwork.scheduler.plan import Admission, Chunk, StepPlan, StepResult
from graftwork.scheduler.request import Request
from graftwork.transport.messages import Ending, Progress, RequestSpec, sendable

logger = logging.getLogger("graftwork")

_ABORTED = Ending("abort", "The request was aborted.")


class _Handover(Protocol):
    """The points at which `scheduler/handover.py` is told of a request."""

    def admitted(self, request: Request) -> None: ...

    def takes(self, request: Request) -> bool: ...

    def ended(self, spec: RequestSpec, ending: Ending) -> None: ...

    def state(self) -> dict[str, int]: ...


@dataclass
class _Step:
    number: int
    budget: int
    plan: StepPlan = field(default_factory=StepPlan)
    decoding: list[Request] = field(default_factory=list)
    """One for each of `plan.rows`."""
    reading: list[Request] = field(default_factory=list)
    """One for each of `plan.chunks`."""
    to_release: list[Request] = field(default_factory=list)
    """Requests that have ended, and whose pages this step was the last to use."""


class Scheduler:
    """Each plan must be followed, in order, by a `commit`, or else by one `fail` for all."""

    def __init__(
        self, config: SchedulerConfig, pool: PagePool, build_policy: Callable[[], SchedulingPolicy]
    ) -> None:
        self._config = config
        self._pool = pool
        self._sliding = pool.sliding
        self._policy = GuardedPolicy(build_policy)
        self.gate = Gate()
        self._running: dict[str, Request] = {}
        self._admitter = Admitter(config, pool, self._policy, self._running.values())
        self.prerequisites = self._admitter.prerequisites
        """A new request passes each in turn."""
        self.adapter_digests: dict[str, str] = {}
        """By the id of each request that has acquired an adapter."""
        self.handover: _Handover | None = None
        self._lent: set[Request] = set()
        """Those that no longer run, and whose pages the handover is still reading."""
        self._drafting: Drafting | None = None
        self._micro_batches: MicroBatches | None = None
        self._steps: deque[_Step] = deque()
        self._progress: list[Progress] = []
        self._arrivals = count()
        self._num_steps = 0
        self._num_retractions = 0

    @property
    def pool(self) -> PagePool:
        return self._pool

    @property
    def idle(self) -> bool:
        return not (self._running or self._steps) and self._admitter.idle

    @property
    def at_rest(self) -> bool:
        """Whether no step is running, and none will until it is told something."""
        return not self._steps and (bool(self.gate.stops) or self.idle)

    @property
    def prompts_in_flight(self) -> list[list[Request]]:
        """For each planned step, oldest first, the requests that have a chunk in it."""
        return [step.reading for step in self._steps]

    def draft(self, length: DraftPolicy, max_queries: int, lookahead: int = 0) -> None:
        """Grant drafts, in steps of up to `max_queries` tokens. Call it before any `add`."""
        self._pool.lookahead = lookahead
        self._drafting = Drafting(self._pool, self._policy, length, max_queries)

    def fill_stages(self, count: int) -> MicroBatches:
        """Plan for a pipeline. Call it before any `add` and after `draft`, and never `fail`."""
        # A step with drafts is alone in flight, so it had better have every request.
        self._micro_batches = MicroBatches(1 if self._drafting else count, self._admitter.forget)
        return self._micro_batches

    def serve_adapters(self, backend: LoraBackend) -> None:
        """Call this once all other prerequisites are in place."""
        names = AdapterNames(backend, self.adapter_digests)
        self.prerequisites.insert(0, names)
        self.prerequisites.append(AdapterSlots(backend, names, self._admitter, self.gate))

    def add(self, spec: RequestSpec) -> None:
        request = Request(spec, next(self._arrivals), self._config.priority_sign)
        if refusal := self.gate.refusal or self._admitter.refusal(bool(self.gate.stops)):
            self._end(request, Ending("overloaded", refusal))
            return
        try:
            self._admitter.prepare(request)
        except Exception as error:  # It holds no row or page yet, so no other is affected.
            logger.exception("A request can't be admitted.")
            message = f"Admission failed with {name_failure(error)}: {error}"
            self._end(request, Ending("error", sendable(message)))

    def take_prepared(self) -> None:
        """Ask the prerequisites which requests they have let go. Each plan does so too."""
        for request, ending in self._admitter.take_prepared():
            self._end(request, ending)

    def abort(self, request_id: str, ending: Ending = _ABORTED) -> None:
        for requests in (self._running, self._admitter.waiting, self._admitter.held):
            if request := requests.get(request_id):
                self._end(request, ending)

    def abort_all(self) -> None:
        for request in [*self._running.values(), *self._admitter.queued]:
            self.abort(request.id)

    def retract_all(self) -> None:
        """Only when every planned step has been committed."""
        for request in list(self._running.values()):
            self._retract(request)

    def take_back(self, request: Request) -> None:
        """The handover is done with the pages of a request that it took."""
        self._lent.remove(request)
        self._release(request)

    def forget_kv(self) -> None:
        """Empty the cache, and keep out of it what the running requests hold now."""
        for request in (*self._running.values(), *self._lent):
            request.stale = True
        self._pool.clear_cache()

    def flush_cache(self) -> bool:
        if can_flush := self.at_rest and not self._running:
            self._pool.clear_cache()
        return can_flush

    def take_progress(self) -> list[Progress]:
        progress, self._progress = self._progress, []
        return progress

    def state(self) -> dict[str, Any]:
        queued = self._admitter.queued
        num_used_pages = self._pool.count_used()
        return {
            "num_running_reqs": len(self._running),
            "num_waiting_reqs": len(queued),
            "num_waiting_tokens": sum(len(request.token_ids) for request in queued),
            "num_used_tokens": num_used_pages * self._pool.page_size,
            "num_pages": self._pool.num_pages,
            "num_free_pages": self._pool.num_free,
            "num_cached_pages": self._pool.num_idle,
            "num_used_pages": num_used_pages,
            "num_retractions": self._num_retractions,
            "num_steps": self._num_steps,
            **self._pool.state(),
            **(self._sliding.state() if self._sliding else {}),
            **(self._drafting.state() if self._drafting else {}),
            **(self.handover.state() if self.handover else {}),
        }

    def plan(self) -> StepPlan | None:
        """The next step, or None if nothing can run before a commit or an arrival."""
        while self._policy.failed:
            self.abort(*self._policy.failed.popitem())
        if self._admitter.held:
            self.take_prepared()
        if self.gate.stops or not self._preempt():
            return None
        if self._drafting and self._steps and self._drafting.needs_commit(self._steps[-1].plan):
            return None
        step = _Step(self._num_steps, self._config.prompt_budget)
        if not self._grow(step):
            return None
        decoding, reading = [], []
        for request in self._running.values():
            if not request.fed_by_device:
                reading.append(request)
            elif request.num_computed < request.max_computed:
                decoding.append(request)
        if self._micro_batches:
            decoding = self._micro_batches.choose(decoding)
        for request in sorted(reading, key=lambda request: -request.urgency):
            if self._config.priority_sign:
                self._admit(step, outranking=request)
            self._grant_chunk(step, request)
        self._admit(step)
        if self._config.mixed or not step.reading:
            self._grant_next_tokens(step, decoding)
        if not (step.decoding or step.reading):
            return None
        if self._drafting:
            self._drafting.tell_tokens(step.plan, step.decoding)
            if not (self._steps or step.reading):
                self._drafting.grant(step.plan, step.decoding)
        if self._sliding:
            step.plan.sliding_pages = self._sliding.take_edits()
        granted = [chunk.num_tokens for chunk in step.plan.chunks]
        self._policy.served(step.decoding + step.reading, [1] * len(step.decoding) + granted)
        self._admitter.reserve.decay()
        self._num_steps += 1
        self._steps.append(step)
        return step.plan

    def commit(self, result: StepResult) -> None:
        """Record the result of the oldest planned step."""
        step = self._steps.popleft()
        if self._drafting:
            self._drafting.commit(step.plan, step.decoding, result)
        if self._sliding:
            for request, position in zip(step.decoding, step.plan.positions, strict=True):
                self._sliding.slide(request, position + 1)
            for request, chunk in zip(step.reading, step.plan.chunks, strict=True):
                self._sliding.slide(request, chunk.start + chunk.num_tokens)
        for index, scores in result.prompt_logprobs.items():
            if not step.reading[index].ended:
                step.reading[index].prompt_logprobs += scores
        if result.hidden_states:
            _deliver_hidden_states(step, result)
        for index, vector in result.vectors.items():
            step.reading[index].vector = vector
        sampled = step.decoding
        for request, chunk in zip(step.reading, step.plan.chunks, strict=True):
            if chunk.samples:
                sampled.append(request)
            elif not (request.ended or request.num_owed) and request.last_step == step.number:
                self._finish_reading(request)
        for index, logprobs in result.logprobs.items():
            sampled[index].logprobs.append(logprobs)
        for index, ending in result.failures.items():
            if not sampled[index].ended:
                self._end(sampled[index], ending)
        for request, token_id in zip(sampled, result.token_ids, strict=True):
            if not request.ended:
                self._append(request, token_id)
        for request in step.to_release:
            self._release(request)

    def fail(self, message: str) -> None:
        """The planned steps are lost: end their requests, and trust no page that they wrote."""
        steps, self._steps = self._steps, deque()
        for step in steps:
            for request in step.to_release:
                self._release(request)
            for request in step.decoding + step.reading:
                if not request.ended:
                    self._end(request, Ending("error", message))
        self.retract_all()
        self._pool.clear_cache()

    def _preempt(self) -> bool:
        """Make room for an urgent request. False asks for the planned steps to commit first."""
        victims = self._admitter.victims()
        if victims and self._steps:
            return False
        self._admitter.blocked = None
        for victim in victims:
            self._retract(victim)
        return True

    def _grow(self, step: _Step) -> bool:
        """Give a page to each request that has filled its last, retracting others if need be.

        Retraction waits for an empty pipeline, so that no work is lost and the pages come back at
        once. False asks for that.
        """
        page_size, sliding = self._pool.page_size, self._sliding
        growing = [
            request
            for request in self._running.values()
            if request.max_computed > request.num_computed == len(request.pages) * page_size
        ]
        if self._micro_batches:  # For the others there may be no plan to carry a page.
            growing = self._micro_batches.ready(growing)
        if len(growing) > self._pool.num_available or (sliding and self._lacks_sliding_pages()):
            if self._steps:
                return False
            self._admitter.reserve.reset()
            victims = self._policy.victims(list(self._running.values()))
            for victim in cast(Iterable[Request], victims):
                self._retract(victim)
                growing = [request for request in growing if request is not victim]
                if len(growing) <= self._pool.num_available and not self._lacks_sliding_pages():
                    break
        for request, page in zip(growing, self._pool.allocate(len(growing)), strict=True):
            step.plan.new_pages.append((request.row, len(request.pages), page))
            request.pages.append(page)
        if sliding:
            for request in sliding.growing(self._running.values()):
                sliding.extend(request, 1)
        return True

    def _lacks_sliding_pages(self) -> bool:
        if not (sliding := self._sliding):
            return False
        return len(sliding.growing(self._running.values())) > sliding.num_available

    def _admit(self, step: _Step, outranking: Request | None = None) -> None:
        if not self._admitter.waiting:
            return
        for request, prefix in self._admitter.admit(step, outranking):
            self._running[request.id] = request
            self._pool.attach(request, prefix)
            if not request.num_retractions:
                request.cached_tokens = request.num_computed
            if self.handover:
                self.handover.admitted(request)
            step.plan.admissions.append(_admission(request))
            self._grant_chunk(step, request)

    def _grant_chunk(self, step: _Step, request: Request) -> None:
        owed = granted = request.num_owed
        if not owed or step.budget <= 0:
            return
        if self._config.chunked:
            granted = self._policy.limit_grant(request, min(owed, step.budget))
        if self._sliding:
            granted = self._sliding.extend(request, granted)
        start, end = request.num_computed, request.num_computed + granted
        samples = granted == owed and request.max_new_tokens > 0
        chunk = Chunk(request.row, start, request.token_ids[start:end].tobytes(), samples)
        unscored = request.unscored
        if scored := range(max(start, unscored.start), min(end, unscored.stop)):
            chunk.score_offset = scored.start - start
            chunk.score_ids = request.token_ids[scored.start + 1 : scored.stop + 1].tolist()
        step.plan.chunks.append(chunk)
        step.reading.append(request)
        step.budget -= granted
        if len(step.reading) == self._config.max_prompts:
            step.budget = 0
        request.num_computed = end
        request.fed_by_device = samples
        request.last_step = step.number
        # A grant is never taken back, so the next request in this very step may share its pages.
        self._pool.index(request)

    def _grant_next_tokens(self, step: _Step, requests: list[Request]) -> None:
        step.decoding = requests
        step.plan.rows = [request.row for request in requests]
        step.plan.positions = [request.num_computed for request in requests]
        for request in requests:
            request.num_computed += 1
            request.last_step = step.number

    def _append(self, request: Request, token_id: int) -> None:
        request.token_ids.append(token_id)
        length = len(request.token_ids)
        if token_id in request.spec.sampling.stop_token_ids:
            self._end(request, Ending("stop"))
        elif length == request.max_length:
            self._end(request, Ending("length"))
        elif length >= request.next_report:
            self._progress.append(request.report())

    def _finish_reading(self, request: Request) -> None:
        if self.handover and self.handover.takes(request):
            self._admitter.held[request.id] = self._running.pop(request.id)
            self._lent.add(request)
        else:
            self._end(request, Ending("length"))

    def _end(self, request: Request, ending: Ending) -> None:
        """The one way out for every request."""
        request.ended = True
        self._progress.append(request.report(ending))
        (self._micro_batches or self._admitter).forget(request)
        if self.handover:
            self.handover.ended(request.spec, ending)
        if not self._running.pop(request.id, None):
            return
        for step in self._steps:
            if step.number == request.last_step:
                step.to_release.append(request)
                return
        self._release(request)

    def _retract(self, request: Request) -> None:
        del self._running[request.id]
        self._release(request)
        request.num_retractions += 1
        self._num_retractions += 1
        self._admitter.enqueue(request)

    def _release(self, request: Request) -> None:
        self._pool.release(request)
        self._admitter.free_rows.append(request.row)
        request.fed_by_device = False
        request.num_told = 0


def _admission(request: Request) -> Admission:
    spec = request.spec
    embeds = spec.images[0].pixels if spec.images and spec.images[0].is_input_embeds else None
    return Admission(
        request.row,
        request.pages.copy(),
        spec.sampling,
        spec.logprobs,
        request.token_ids[request.num_prompt_tokens :].tolist(),
        spec.return_hidden_states,
        spec.processors,
        spec.token_ids if spec.processors else b"",
        spec.id if spec.guide else "",
        spec.pooling,
        () if embeds else spec.images,
        request.adapter_slot,
        embeds,
    )


def _deliver_hidden_states(step: _Step, result: StepResult) -> None:
    requests = step.decoding + step.reading
    starts = step.plan.positions + [chunk.start for chunk in step.plan.chunks]
    for index, states in result.hidden_states.items():
        requests[index].add_hidden_states(starts[index], states)
