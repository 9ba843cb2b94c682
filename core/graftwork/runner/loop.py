"""The one loop: take messages, plan, launch, commit."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from graftwork.api import Platform, name_failure
from graftwork.runner.control import Control
from graftwork.runner.monitor import Monitor
from graftwork.runner.runner import LaunchedStep
from graftwork.runner.stages import Stages
from graftwork.runner.watchdog import Watchdog
from graftwork.scheduler import Scheduler
from graftwork.scheduler.plan import StepPlan
from graftwork.transport.commands import GetState, Observe
from graftwork.transport.link import Link
from graftwork.transport.messages import (
    Abort,
    Call,
    FromLoop,
    Outputs,
    Reply,
    Stop,
    Submit,
    ToLoop,
    sendable,
)

logger = logging.getLogger("graftwork")

T = TypeVar("T")

_HELD_POLL_SECONDS = 0.005
_REPORT_SECONDS = 5.0


class _StepFailed(Exception):
    """The runner raised. The scheduler's state is whole, so other requests can go on."""


def _guarded(stage: Callable[[Any], T], argument: object) -> T:
    try:
        return stage(argument)
    except Exception as error:
        raise _StepFailed(f"The step failed with {name_failure(error)}: {error}") from error


class StepLoop:
    def __init__(
        self,
        scheduler: Scheduler,
        stages: Stages,
        control: Control,
        platform: Platform,
        link: Link[FromLoop, ToLoop],
        watchdog: Watchdog,
        *,
        overlap: bool,
        memory_usage: Mapping[str, float],
    ) -> None:
        self._scheduler = scheduler
        self._stages = stages
        self._control = control
        self._platform = platform
        self._link = link
        self._watchdog = watchdog
        self._overlap = overlap
        self._memory_usage = memory_usage
        self._ahead = deque[StepPlan]()
        """Steps that only a pipeline's earlier stages have been given."""
        self._in_flight: LaunchedStep | None = None
        self._rate = _Rate()
        self._monitor: Monitor | None = None
        control.handlers[GetState] = lambda _: self._state()
        control.handlers[Observe] = self._observe

    def run(self) -> None:
        """Serve until told to stop. Raises only if the engine can't go on."""
        timeout: float | None = None
        while True:
            for message in self._link.receive(timeout):
                if isinstance(message, Stop):
                    return
                self._handle(message)
            busy = self._advance(plan_next=True)
            with self._watchdog.call:
                replies = self._control.settle()
            if replies:
                self._report(replies)
            if self._monitor:
                self._monitor.report()
            if self._scheduler.at_rest:
                self._rate.pause()
                timeout = _HELD_POLL_SECONDS if self._control.needs_polling else None
            else:
                # With requests but no work, the policy is holding them back.
                timeout = 0 if busy else _HELD_POLL_SECONDS

    def _handle(self, message: ToLoop) -> None:
        if isinstance(message, Submit):
            since = time.monotonic()
            for spec in message.requests:
                self._scheduler.add(spec)
            if self._monitor:
                self._monitor.enqueued(message.requests, since)
        elif isinstance(message, Abort):
            for request_id in message.ids:
                self._scheduler.abort(request_id)
        elif isinstance(message, Call):
            # Requests that have just ended hold their pages until their steps are committed.
            self._advance(plan_next=False)
            while self._ahead or self._in_flight:
                self._advance(plan_next=False)
            with self._watchdog.call:
                self._report(self._control.call(message))

    def _observe(self, _: Observe) -> None:
        if self._monitor is None:
            self._monitor = Monitor(self._scheduler, self._stages, self._link.send, self._state)

    def _report(self, replies: Iterable[Reply]) -> None:
        """Progress goes first, so that what follows a reply has happened after its command."""
        if progress := self._scheduler.take_progress():
            self._link.send(Outputs(progress))
        for reply in replies:
            self._link.send(reply)

    def _advance(self, plan_next: bool) -> bool:
        """Take one step, and tell whether there was work."""
        with self._watchdog.step:
            plan = self._stages.plan() if plan_next else None
            busy = plan is not None or self._in_flight is not None or bool(self._ahead)
            try:
                self._step(self._due(plan))
            except _StepFailed as failure:
                logger.error("A step failed, and its requests with it.", exc_info=failure.__cause__)
                self._platform.synchronize()
                self._in_flight = None
                self._scheduler.fail(sendable(str(failure)))
        self._report(())
        return busy

    def _due(self, plan: StepPlan | None) -> StepPlan | None:
        """Queue the plan, and take the oldest once the queue is full or can't grow."""
        if plan:
            self._stages.announce(plan)
            self._ahead.append(plan)
            if len(self._ahead) <= self._stages.lead:
                return None
        return self._ahead.popleft() if self._ahead else None

    def _step(self, plan: StepPlan | None) -> None:
        launched = _guarded(self._stages.launch, plan) if plan else None
        self._commit()  # the step before, while the device runs this one
        if launched:
            _guarded(self._stages.sample, launched)
            self._in_flight = launched
            if not self._overlap:
                self._commit()

    def _commit(self) -> None:
        step, self._in_flight = self._in_flight, None
        if step is None:
            return
        result = _guarded(self._stages.collect, step)
        self._stages.commit(result)
        accepted = sum(len(run.token_ids) for run in result.runs) if result.runs else 0
        if self._rate.add(len(result.token_ids) + accepted) and logger.isEnabledFor(logging.INFO):
            logger.info(
                "%(num_running_reqs)d running, %(num_waiting_reqs)d waiting, %(num_used_pages)d of "
                "%(num_pages)d pages in use, %(last_gen_throughput).0f tokens a second",
                self._state(),
            )

    def _state(self) -> dict[str, Any]:
        return {
            **self._scheduler.state(),
            "stopped_by": list(self._scheduler.gate.stops),
            "last_gen_throughput": self._rate.last,
            "memory_usage": dict(self._memory_usage),
        }


class _Rate:
    """Tokens a second, over periods in which the engine is busy."""

    def __init__(self) -> None:
        self.last = 0.0
        self._since: float | None = None
        self._tokens = 0

    def add(self, tokens: int) -> bool:
        """Count a step's tokens, and tell whether that ended a period."""
        now = time.monotonic()
        if self._since is None:
            self._since, self._tokens = now, 0
            return False
        self._tokens += tokens
        self.last = self._tokens / max(now - self._since, 1e-9)
        if now - self._since < _REPORT_SECONDS:
            return False
        self._since, self._tokens = now, 0
        return True

    def pause(self) -> None:
        self._since = None
