"""Has every rank run its part of the leader's forward passes.

The leader alone drafts and samples, so grammars, processors and chance can't part the ranks. The
others get the tokens from device to device, which lets steps overlap as they do with one rank.
"""

from collections.abc import Callable
from typing import TypeVar

from msgspec.structs import replace

from graftwork.api import name_failure
from graftwork.ranks.channel import RankFailure
from graftwork.ranks.mesh import Mesh
from graftwork.ranks.messages import Pages, Step
from graftwork.runner.early import EarlyRunner
from graftwork.runner.part import expert_layers
from graftwork.runner.runner import LaunchedStep, Runner
from graftwork.runner.speculation.verifier import Verifier
from graftwork.runner.stages import Stages
from graftwork.scheduler import Scheduler
from graftwork.scheduler.micro_batches import MicroBatches
from graftwork.scheduler.plan import StepPlan

T = TypeVar("T")
R = TypeVar("R")


class SharedSteps:
    """What each rank does for a plan."""

    def __init__(self, mesh: Mesh, runner: Runner) -> None:
        self._mesh = mesh
        self._runner = runner
        self._group = runner.model.context.expert_group
        self._routes = [x.routes for x in expert_layers(runner.model.context) if x.routes]

    def launch(self, plan: StepPlan) -> LaunchedStep:
        if self._group:
            self._group.num_tokens = plan.common_size
        step = self._launch_tokens(plan) if plan.num_tokens else self._launch_empty(plan)
        if self._group:
            self._group.num_tokens = 0  # Steps that are made up have one size everywhere.
        return step

    def _launch_tokens(self, plan: StepPlan) -> LaunchedStep:
        mesh, runner = self._mesh, self._runner
        taps = [runner.taps.buffer] if runner.taps else []
        if mesh.inlet and runner.carried is not None:
            for buffer in (runner.carried, *taps):
                mesh.inlet.receive(buffer[: plan.num_tokens])
        elif mesh.inlet:
            mesh.inlet.receive(runner.inputs.unseen_tokens)
        if mesh.ranks and mesh.stage.is_first:
            mesh.ranks.broadcast(runner.inputs.unseen_tokens)
        step = runner.launch(plan)
        if mesh.outlet and isinstance(runner, EarlyRunner):
            for buffer in (runner.result, *taps):
                mesh.outlet.send(buffer[: plan.num_tokens])
        return step

    def _launch_empty(self, plan: StepPlan) -> LaunchedStep:
        """Only other replicas have tokens, so only the experts here have work."""

        def serve() -> None:
            for routes in self._routes:
                routes.serve_others()

        replayer = self._runner.replayer
        if self._routes and plan.common_size in replayer.decode_sizes:
            replayer.run(("empty", plan.common_size), serve)
        else:
            serve()
        return LaunchedStep([], None)


class LeadingSteps:
    """Earlier stages get a plan when it is made, and the leader's own stage when it is due."""

    def __init__(self, mesh: Mesh, runner: Runner) -> None:
        self._mesh = mesh
        self._runner = runner
        self._shared = SharedSteps(mesh, runner)
        self._micro_batches: MicroBatches | None = None
        self._verifier: Verifier | None = None
        self.num_announced = self.num_launched = 0

    def attach(self, scheduler: Scheduler, steps: Runner | Verifier, stages: Stages) -> None:
        count = self._mesh.stage.count
        if count > 1:
            self._micro_batches = scheduler.fill_stages(count)
        if isinstance(steps, Verifier):
            self._verifier, steps.launch_target = steps, fatally(self._launch_target)
        stages.announce = fatally(self._announce)
        # A step with drafts starts only when it is due, and partners must start theirs with it.
        stages.lead = 0 if self._verifier and self._mesh.partners else count - 1
        # A proposer may fail alone, unless other stages or replicas have gone ahead.
        may_fail = self._verifier and count == 1 and not self._mesh.partners
        stages.launch = self._launch if may_fail else fatally(self._launch)
        if count > 1:  # Later steps are under way, and can't be taken back.
            stages.sample, stages.collect = fatally(stages.sample), fatally(stages.collect)

    def _launch_here(self, plan: StepPlan) -> LaunchedStep:
        """On the leader's stage."""
        if self._mesh.ranks:
            self._mesh.channel.send(Step(_for_followers(plan)), range(1, self._mesh.width))
        return self._shared.launch(plan)

    def _announce(self, plan: StepPlan) -> None:
        self.num_announced += 1
        if not plan.drafts:  # Such a step is alone in flight, and starts once it has them.
            self._start(plan)

    def _start(self, plan: StepPlan) -> None:
        mesh = self._mesh
        if mesh.outlet:
            mesh.channel.send(Step(_for_followers(plan)), range(mesh.width, mesh.channel.size))
            if plan.num_tokens:
                mesh.outlet.send(self._runner.inputs.unseen_tokens)

    def _launch(self, plan: StepPlan) -> LaunchedStep | None:
        self.num_launched += 1
        if not plan.num_tokens:
            self._launch_here(plan)
            return None
        if plan.drafts and (plan.new_pages or plan.sliding_pages):
            # The verifier enters these before it drafts, and takes them out of the plan.
            self._mesh.channel.send(Pages(_for_followers(plan)))
        step = self._verifier.launch(plan) if self._verifier else self._launch_here(plan)
        if self._micro_batches:
            self._micro_batches.launched()
        return step

    def _launch_target(self, plan: StepPlan) -> LaunchedStep:
        if plan.drafts:
            self._start(plan)
        return self._launch_here(plan)


def fatally(stage: Callable[[T], R]) -> Callable[[T], R]:
    """For work that the other ranks wait for."""

    def run(argument: T) -> R:
        try:
            return stage(argument)
        except Exception as error:
            raise RankFailure(f"A step failed with {name_failure(error)}: {error}") from error

    return run


def _for_followers(plan: StepPlan) -> StepPlan:
    admissions = [
        replace(one, guided_id="", processors=None, prompt_ids=b"", return_hidden_states=False)
        for one in plan.admissions
    ]
    return replace(plan, admissions=admissions, drafts=[])
