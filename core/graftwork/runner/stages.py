"""The stages of a step, and the time that they take."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from graftwork.runner.runner import LaunchedStep
from graftwork.scheduler.plan import StepPlan, StepResult
from graftwork.transport.commands import GetStageTimes

T = TypeVar("T")


@dataclass
class Stages:
    """What the loop calls. An instrument wraps these while it is on, and costs nothing when off."""

    plan: Callable[[], StepPlan | None]
    launch: Callable[[StepPlan], LaunchedStep | None]
    """None for an empty plan, which serves other replicas and has nothing to sample or commit."""
    sample: Callable[[LaunchedStep], None]
    collect: Callable[[LaunchedStep], StepResult]
    commit: Callable[[StepResult], None]
    announce: Callable[[StepPlan], None] = lambda _: None
    """Starts a step on a pipeline's earlier stages. `launch` finishes it, up to `lead` plans on."""
    lead: int = 0


class StageTimer:
    """Measures the host's time. Where a device runs behind the host, its own shows under `wait`."""

    def __init__(self, stages: Stages) -> None:
        self._times: dict[str, dict[str, float]] = {}
        prefill, decode = (self._timed(name, stages.launch) for name in ("prefill", "decode"))
        stages.plan = self._timed("schedule", stages.plan)
        stages.launch = lambda plan: (prefill if plan.chunks else decode)(plan)
        stages.sample = self._timed("sample", stages.sample)
        stages.collect = self._timed("wait", stages.collect)
        stages.commit = self._timed("commit", stages.commit)

    def report(self, command: GetStageTimes) -> dict[str, dict[str, float]]:
        report = {name: times.copy() for name, times in self._times.items()}
        if command.reset:
            for times in self._times.values():
                times.update(count=0, total_seconds=0.0, max_seconds=0.0)
        return report

    def _timed(self, name: str, stage: Callable[..., T]) -> Callable[..., T]:
        times = self._times[name] = {"count": 0, "total_seconds": 0.0, "max_seconds": 0.0}

        def timed(*arguments: Any) -> T:
            started = time.perf_counter()
            result = stage(*arguments)
            seconds = time.perf_counter() - started
            times["count"] += 1
            times["total_seconds"] += seconds
            times["max_seconds"] = max(times["max_seconds"], seconds)
            return result

        return timed
