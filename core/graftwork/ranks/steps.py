"""Has every rank run the leader's forward passes.

The leader alone drafts and samples, so grammars, processors and chance can't part the ranks. The
others get the tokens from device to device, which lets steps overlap as they do with one rank.
"""

from collections.abc import Callable

from msgspec.structs import replace

from graftwork.ranks.channel import RankFailure
from graftwork.ranks.member import Member
from graftwork.ranks.messages import Pages, Step
from graftwork.runner.runner import LaunchedStep, Runner
from graftwork.runner.speculation.verifier import Verifier
from graftwork.runner.stages import Stages
from graftwork.scheduler.plan import StepPlan


def launch_together(member: Member, runner: Runner, plan: StepPlan) -> LaunchedStep:
    member.ranks.broadcast(runner.inputs.unseen_tokens)
    return runner.launch(plan)


def lead_steps(member: Member, runner: Runner, steps: Runner | Verifier, stages: Stages) -> None:
    def launch(plan: StepPlan) -> LaunchedStep:
        member.channel.send(Step(_for_followers(plan)))
        try:
            return launch_together(member, runner, plan)
        except Exception as error:
            raise RankFailure(f"A step failed with {type(error).__name__}: {error}") from error

    if isinstance(steps, Verifier):
        steps.launch_target = launch
        stages.launch = _with_pages_first(member, steps.launch)
    else:
        stages.launch = launch


def _with_pages_first(
    member: Member, verify: Callable[[StepPlan], LaunchedStep]
) -> Callable[[StepPlan], LaunchedStep]:
    """The verifier enters a plan's new pages before it drafts, and takes them out of the plan."""

    def launch(plan: StepPlan) -> LaunchedStep:
        if plan.drafts and (plan.new_pages or plan.sliding_pages):
            member.channel.send(Pages(_for_followers(plan)))
        return verify(plan)

    return launch


def _for_followers(plan: StepPlan) -> StepPlan:
    admissions = [
        replace(admission, guided_id="", processors=None, prompt_ids=b"")
        for admission in plan.admissions
    ]
    return replace(plan, admissions=admissions, drafts=[])
