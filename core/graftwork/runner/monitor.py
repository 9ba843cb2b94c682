"""What the loop tells observers. It exists only once a front end has asked."""

import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from graftwork.api.observers import LoopFigures
from graftwork.runner.stages import Stages
from graftwork.scheduler import Scheduler
from graftwork.scheduler.plan import StepPlan, StepResult
from graftwork.scheduler.request import Request
from graftwork.transport.messages import Figures, FromLoop, RequestSpec, Timing, Timings

_FIGURES_SECONDS = 0.25
_MAX_STEPS_IN_FLIGHT = 512


class Monitor:
    """Its work grows with the prompts that are read, not with the tokens that are generated."""

    def __init__(
        self,
        scheduler: Scheduler,
        stages: Stages,
        send: Callable[[FromLoop], None],
        state: Callable[[], Mapping[str, Any]],
    ) -> None:
        self._scheduler = scheduler
        self._send = send
        self._state = state
        self._planned_at: deque[float] = deque(maxlen=_MAX_STEPS_IN_FLIGHT)
        self._hit_rate = 0.0
        self._due = 0.0
        self._plan, self._commit = stages.plan, stages.commit
        stages.plan, stages.commit = self._timed_plan, self._timed_commit

    def enqueued(self, specs: Sequence[RequestSpec], since: float) -> None:
        now = time.monotonic()
        self._send(Timings([Timing(spec.id, "enqueue", since, now) for spec in specs]))

    def report(self) -> None:
        """Send the figures if they are due, or if none may follow for a while."""
        now, at_rest = time.monotonic(), self._scheduler.at_rest
        if now < self._due and not at_rest:
            return
        self._due = now + _FIGURES_SECONDS
        state = self._state()
        figures = LoopFigures(
            num_running_reqs=state["num_running_reqs"],
            num_waiting_reqs=state["num_waiting_reqs"],
            num_used_tokens=state["num_used_tokens"],
            token_usage=max(
                state["num_used_pages"] / state["num_pages"],
                state.get("num_used_sliding_pages", 0) / state.get("num_sliding_pages", 1),
            ),
            gen_throughput=0.0 if at_rest else state["last_gen_throughput"],
            cache_hit_rate=self._hit_rate,
            spec_accept_length=state.get("avg_spec_accept_length", 0.0),
            num_steps=state["num_steps"],
            num_retractions=state["num_retractions"],
        )
        self._send(Figures(figures))

    def _timed_plan(self) -> StepPlan | None:
        plan = self._plan()
        if plan is None or not (plan.rows or plan.chunks):
            return plan
        self._planned_at.append(time.monotonic())
        if plan.admissions:
            rows = {admission.row for admission in plan.admissions}
            reading = self._scheduler.prompts_in_flight[-1]
            if new := [r for r in reading if r.row in rows and not r.num_retractions]:
                cached = sum(request.cached_tokens for request in new)
                self._hit_rate = cached / sum(request.num_prompt_tokens for request in new)
        return plan

    def _timed_commit(self, result: StepResult) -> None:
        steps = self._scheduler.prompts_in_flight
        reading = [r for r in steps[0] if not (r.ended or _has_output(r))]
        self._commit(result)
        if reading:
            span = self._planned_at[-len(steps)], time.monotonic()
            timings = [
                Timing(r.id, "first_token" if _has_output(r) else "prefill", *span) for r in reading
            ]
            self._send(Timings(timings))


def _has_output(request: Request) -> bool:
    return len(request.token_ids) > request.num_prompt_tokens
