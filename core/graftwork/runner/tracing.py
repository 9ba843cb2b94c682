"""Has a profiler record the steps that `start_profile` asks for."""

import logging
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from graftwork.api import Platform, Profiler, ProfilerContext, RequestError, name_failure
from graftwork.registry import Setup
from graftwork.runner.directories import writable_directory
from graftwork.runner.runner import LaunchedStep
from graftwork.runner.stages import Stages
from graftwork.scheduler.plan import StepPlan
from graftwork.transport.commands import StartTrace

logger = logging.getLogger("graftwork")


class Tracer:
    def __init__(
        self, setup: Setup, stages: Stages, platform: Platform, count_steps: Callable[[], int]
    ) -> None:
        self._setup = setup
        self._stages = stages
        self._platform = platform
        self._count_steps = count_steps
        self._trace: _Trace | None = None

    def start(self, command: StartTrace) -> None:
        if self._trace and self._trace.parts:
            raise RequestError("A profile is being taken. Call stop_profile first.")
        context = ProfilerContext(
            platform=self._platform,
            activities=command.activities,
            with_stack=command.with_stack,
            record_shapes=command.record_shapes,
        )
        profiler = self._setup.build(self._setup.choose("profiler"), context)
        num_skipped = command.start_step - self._count_steps()
        self._trace = _Trace(command, profiler, self._stages, self._platform, num_skipped)

    def stop(self, _: object = None) -> None:
        trace, self._trace = self._trace, None
        if trace is None:
            raise RequestError("No profile is being taken. Call start_profile first.")
        trace.close()
        if trace.failure:
            raise RequestError(trace.failure)

    def close(self) -> None:
        if self._trace:
            self._trace.close()


class _Trace:
    """Wraps the stages until each of its `parts` has been written."""

    def __init__(
        self,
        command: StartTrace,
        profiler: Profiler,
        stages: Stages,
        platform: Platform,
        num_skipped: int,
    ) -> None:
        self._command = command
        self._profiler = profiler
        self._stages = stages
        self._platform = platform
        self._num_skipped = num_skipped
        directory = writable_directory(command.output_dir, "output_dir")
        self._stem = directory / f"{time.time():.6f}{command.label}"
        self.parts = {"-prefill", "-decode"} if command.profile_by_stage else {""}
        self.failure: str | None = None
        self._running: str | None = None
        """The part that is being recorded."""
        self._num_steps = 0
        self._launch, self._sample = stages.launch, stages.sample
        stages.launch, stages.sample = self._traced_launch, self._traced_sample

    def close(self) -> None:
        self.parts.clear()
        self._finish_part()

    def _traced_launch(self, plan: StepPlan) -> LaunchedStep | None:
        part = ("-prefill" if plan.chunks else "-decode") if self._command.profile_by_stage else ""
        if self._running not in (None, part):
            self._finish_part()
        if self._num_skipped > 0:
            self._num_skipped -= 1
        elif self._running is None and part in self.parts:
            if self._attempt(self._profiler.start):
                self._running, self._num_steps = part, 0
            else:
                self.close()
        return self._launch(plan)

    def _traced_sample(self, step: LaunchedStep) -> None:
        self._sample(step)
        self._num_steps += 1
        if self._running is not None and self._num_steps == self._command.num_steps:
            self._finish_part()

    def _finish_part(self) -> None:
        part, self._running = self._running, None
        self.parts -= {part}
        if not self.parts:
            self._stages.launch, self._stages.sample = self._launch, self._sample
        if part is not None:
            stem = Path(f"{self._stem}{part}")
            self._platform.synchronize()
            if self._attempt(partial(self._profiler.stop, stem)):
                logger.info("The profile is in %s*.", stem)

    def _attempt(self, work: Callable[[], None]) -> bool:
        """A profiler's failure is no reason to fail the step's requests."""
        try:
            work()
        except Exception as error:
            self.failure = f"Profiling failed with {name_failure(error)}: {error}"
            logger.exception("%s", self.failure)
            return False
        return True
