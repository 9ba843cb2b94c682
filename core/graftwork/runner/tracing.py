"""Records steps with torch's profiler, as traces for Perfetto or Chrome."""

import logging
import time
from collections.abc import Callable

from torch.profiler import ProfilerActivity, profile

from graftwork.api import Platform, RequestError
from graftwork.runner.directories import writable_directory
from graftwork.runner.runner import LaunchedStep
from graftwork.runner.stages import Stages
from graftwork.scheduler.plan import StepPlan
from graftwork.transport.commands import StartTrace

logger = logging.getLogger("graftwork")


class Tracer:
    def __init__(self, stages: Stages, platform: Platform, count_steps: Callable[[], int]) -> None:
        self._stages = stages
        self._platform = platform
        self._count_steps = count_steps
        self._trace: _Trace | None = None

    def start(self, command: StartTrace) -> None:
        if self._trace and self._trace.parts:
            raise RequestError("A profile is being taken. Call stop_profile first.")
        num_skipped = command.start_step - self._count_steps()
        self._trace = _Trace(command, self._stages, self._platform, num_skipped)

    def stop(self, _: object = None) -> None:
        trace, self._trace = self._trace, None
        if trace is None:
            raise RequestError("No profile is being taken. Call start_profile first.")
        trace.close()

    def close(self) -> None:
        if self._trace:
            self.stop()


class _Trace:
    """Wraps the stages until each of its `parts` has been written to a file."""

    def __init__(
        self, command: StartTrace, stages: Stages, platform: Platform, num_skipped: int
    ) -> None:
        self._command = command
        self._stages = stages
        self._platform = platform
        self._num_skipped = num_skipped
        self._activities = _activities(command, platform)
        self._stem = writable_directory(command.output_dir, "output_dir") / f"{time.time():.6f}"
        self.parts = {"-prefill", "-decode"} if command.profile_by_stage else {""}
        self._profile: profile | None = None
        self._part = ""
        self._num_steps = 0
        self._launch, self._sample = stages.launch, stages.sample
        stages.launch, stages.sample = self._traced_launch, self._traced_sample

    def close(self) -> None:
        self.parts.clear()
        self._finish_part()

    def _traced_launch(self, plan: StepPlan) -> LaunchedStep | None:
        part = ("-prefill" if plan.chunks else "-decode") if self._command.profile_by_stage else ""
        if self._profile and part != self._part:
            self._finish_part()
        if self._num_skipped > 0:
            self._num_skipped -= 1
        elif not self._profile and part in self.parts:
            self._start_part(part)
        return self._launch(plan)

    def _start_part(self, part: str) -> None:
        started = profile(
            activities=self._activities,
            with_stack=self._command.with_stack,
            record_shapes=self._command.record_shapes,
            profile_memory="MEM" in self._command.activities,
        )
        try:
            started.start()
        except RuntimeError as error:
            # No reason to fail the step's requests.
            logger.error("The profiler can't start: %s", error)
            self.close()
        else:
            self._profile, self._part, self._num_steps = started, part, 0

    def _traced_sample(self, step: LaunchedStep) -> None:
        self._sample(step)
        self._num_steps += 1
        if self._profile and self._num_steps == self._command.num_steps:
            self._finish_part()

    def _finish_part(self) -> None:
        taken, self._profile = self._profile, None
        self.parts.discard(self._part)
        if not self.parts:
            self._stages.launch, self._stages.sample = self._launch, self._sample
        if taken:
            path = f"{self._stem}{self._command.label}{self._part}.trace.json.gz"
            self._platform.synchronize()
            taken.stop()
            try:
                taken.export_chrome_trace(path)
                logger.info("The profile is in %s.", path)
            except (OSError, RuntimeError) as error:
                logger.error("The profile can't be written to %s: %s", path, error)


def _activities(command: StartTrace, platform: Platform) -> list[ProfilerActivity]:
    names = {"CPU"} if command.activities & {"CPU", "MEM"} else set()
    if "GPU" in command.activities and platform.device.type != "cpu":
        names.add(platform.device.type.upper())
    if not names:
        raise RequestError("activities leaves nothing to record on this device. Include CPU.")
    return [getattr(ProfilerActivity, name) for name in names]
