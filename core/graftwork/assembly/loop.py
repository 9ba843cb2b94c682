"""The half of a step loop that a replica has once: scheduler, control and the loop itself."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from graftwork.api import CacheTier, Capability
from graftwork.assembly.device import DeviceHalf
from graftwork.assembly.disaggregation import attach_handover
from graftwork.assembly.providers import Assembly
from graftwork.assembly.ready import ready
from graftwork.assembly.tiering import Tiering
from graftwork.registry import Setup
from graftwork.registry.settings import ProcessOptions, RolloutOptions, SchedulingOptions
from graftwork.runner.control import Control, Handlers
from graftwork.runner.grammars.library import GrammarLibrary
from graftwork.runner.loop import StepLoop
from graftwork.runner.rollouts.groups import TrainerGroups
from graftwork.runner.rollouts.memory import Memory
from graftwork.runner.rollouts.updates import Updates
from graftwork.runner.sampling.stage import SamplingStage
from graftwork.runner.stages import Stages, StageTimer
from graftwork.runner.tracing import Tracer
from graftwork.runner.warmup import Warmup
from graftwork.runner.watchdog import Watchdog
from graftwork.scheduler import Scheduler
from graftwork.transport import commands
from graftwork.transport.link import Link
from graftwork.transport.messages import FromLoop, ToLoop

logger = logging.getLogger("graftwork")


def build_loop(
    setup: Setup,
    assembly: Assembly,
    device: DeviceHalf,
    link: Link[FromLoop, ToLoop],
    watchdog: Watchdog,
    cleanup: ExitStack,
    dp_rank: int,
    share_steps: Callable[[Scheduler, Stages], None] = lambda *_: None,
    share_calls: Callable[[Scheduler, Control], None] = lambda *_: None,
) -> StepLoop:
    """Sends `Ready`. The last two bring in other ranks, if there are any."""
    runner, steps = device.runner, device.steps
    scheduler = assembly.scheduler(
        device.scheduling, device.cache, device.num_pages, device.sizes, device.tier
    )
    if device.speculation:
        device.speculation.attach(scheduler, runner)
    stages = Stages(scheduler.plan, steps.launch, steps.sample, steps.collect, scheduler.commit)
    share_steps(scheduler, stages)
    control = _build_control(setup, scheduler, device, stages, cleanup)
    if device.tier:
        cleanup.callback(Tiering(device.tier, scheduler, stages, control, runner.drafter).drain)
    scheduler.prerequisites.append(device.grammars)
    if device.parcels:
        assembly.resolved |= attach_handover(
            setup, runner, device.parcels, scheduler, stages, control, dp_rank, cleanup
        )
    _attach_features(device, scheduler, control)
    share_calls(scheduler, control)
    can_overlap = Capability.OVERLAP in setup.platform.provider.capabilities
    overlap = can_overlap and not setup.get(SchedulingOptions).disable_overlap_schedule
    memory_usage = device.memory_usage()
    logger.info(
        "Weights take %(weight).2f GiB, and %(token_capacity)d tokens of KV %(kvcache).2f GiB.",
        memory_usage,
    )
    link.send(ready(setup, assembly, device, overlap=overlap))
    return StepLoop(
        scheduler,
        stages,
        control,
        device.platform,
        link,
        watchdog,
        overlap=overlap,
        memory_usage=memory_usage,
    )


def _attach_features(device: DeviceHalf, scheduler: Scheduler, control: Control) -> None:
    runner, grammars = device.runner, device.grammars
    if runner.adapters:
        scheduler.serve_adapters(runner.adapters.backend)
        control.handlers |= runner.adapters.handlers
    control.handlers[commands.SetVocabulary] = partial(_set_vocabulary, grammars, runner.sampling)


def _build_control(
    setup: Setup, scheduler: Scheduler, device: DeviceHalf, stages: Stages, cleanup: ExitStack
) -> Control:
    control, runner = Control(scheduler), device.runner
    if setup.get(ProcessOptions).enable_profiler:
        control.handlers[commands.GetStageTimes] = StageTimer(stages).report
    control.handlers |= rollout_handlers(setup, scheduler, device.warmup, cleanup, device.tier)
    tracer = Tracer(setup, stages, runner.platform, lambda: scheduler.state()["num_steps"])
    cleanup.callback(tracer.close)
    control.handlers |= {commands.StartTrace: tracer.start, commands.StopTrace: tracer.stop}
    return control


def rollout_handlers(
    setup: Setup,
    scheduler: Scheduler,
    warmup: Warmup,
    cleanup: ExitStack,
    tier: CacheTier | None = None,
) -> Handlers:
    """The calls that change weights or memory."""
    options, runner = setup.get(RolloutOptions), warmup.runner
    memory = Memory(options, scheduler, warmup)
    if tier:
        memory.watchers.append(tier.mover.weights_changed)
    groups = TrainerGroups(setup, runner.platform)
    cleanup.callback(groups.close)
    return {
        commands.ReleaseMemory: memory.release,
        commands.ResumeMemory: memory.resume,
        commands.JoinGroup: groups.join,
        commands.LeaveGroup: groups.leave,
        **Updates(setup, runner.model, scheduler, memory, groups).handlers,
    }


def _set_vocabulary(
    grammars: GrammarLibrary, sampling: SamplingStage, command: commands.SetVocabulary
) -> None:
    grammars.set_vocabulary(command)
    sampling.masks.rehearse(sampling.logits)
