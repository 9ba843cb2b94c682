"""The one loop: take messages, plan, launch, commit."""

import logging
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from graftwork.runner.runner import LaunchedStep, Runner
from graftwork.runner.watchdog import Watchdog
from graftwork.scheduler import Scheduler
from graftwork.scheduler.plan import StepPlan
from graftwork.transport.link import Link
from graftwork.transport.messages import Abort, Call, FromLoop, Outputs, Reply, Stop, Submit, ToLoop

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
        raise _StepFailed(f"The step failed with {type(error).__name__}: {error}") from error


class StepLoop:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        link: Link[FromLoop, ToLoop],
        *,
        overlap: bool,
        memory_usage: Mapping[str, float],
    ) -> None:
        self._scheduler = scheduler
        self._runner = runner
        self._link = link
        self._overlap = overlap
        self._memory_usage = memory_usage
        self._in_flight: LaunchedStep | None = None
        self._rate = _Rate()

    def run(self, watchdog: Watchdog) -> None:
        """Serve until told to stop. Raises only if the engine can't go on."""
        timeout: float | None = None
        while True:
            messages = self._link.receive(timeout)
            with watchdog:
                for message in messages:
                    if isinstance(message, Stop):
                        return
                    self._handle(message)
                busy = self._advance(plan_next=True)
            if self._scheduler.idle:
                self._rate.pause()
                timeout = None
            else:
                # With requests but no work, the policy is holding them back.
                timeout = 0 if busy else _HELD_POLL_SECONDS

    def _handle(self, message: Submit | Abort | Call) -> None:
        if isinstance(message, Submit):
            for spec in message.requests:
                self._scheduler.add(spec)
        elif isinstance(message, Abort):
            for request_id in message.ids:
                self._scheduler.abort(request_id)
        else:
            # Requests that have just ended hold their pages until the step in flight is committed.
            self._advance(plan_next=False)
            flush = message.method == "flush_cache"
            self._link.send(
                Reply(message.id, self._scheduler.flush_cache() if flush else self._state())
            )

    def _advance(self, plan_next: bool) -> bool:
        """Take one step, and tell whether there was work."""
        plan = self._scheduler.plan() if plan_next else None
        busy = plan is not None or self._in_flight is not None
        try:
            self._step(plan)
        except _StepFailed as failure:
            logger.error("A step failed, and its requests with it.", exc_info=failure.__cause__)
            self._runner.platform.synchronize()
            self._in_flight = None
            self._scheduler.fail(str(failure))
        if progress := self._scheduler.take_progress():
            self._link.send(Outputs(progress))
        return busy

    def _step(self, plan: StepPlan | None) -> None:
        launched = _guarded(self._runner.launch, plan) if plan else None
        self._commit()  # the step before, while the device runs this one
        if launched:
            _guarded(self._runner.sample, launched)
            self._in_flight = launched
            if not self._overlap:
                self._commit()

    def _commit(self) -> None:
        step, self._in_flight = self._in_flight, None
        if step is None:
            return
        result = _guarded(self._runner.collect, step)
        self._scheduler.commit(result)
        if self._rate.add(len(result.token_ids)) and logger.isEnabledFor(logging.INFO):
            logger.info(
                "%(num_running_reqs)d running, %(num_waiting_reqs)d waiting, %(num_used_pages)d of "
                "%(num_pages)d pages in use, %(last_gen_throughput).0f tokens a second",
                self._state(),
            )

    def _state(self) -> dict[str, Any]:
        return {
            **self._scheduler.state(),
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
