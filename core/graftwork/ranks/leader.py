"""The step loop of a replica with several ranks. If any of them ends, so does the replica."""

import logging
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from graftwork.api import Platform, name_failure
from graftwork.assembly.device import DeviceHalf
from graftwork.assembly.loop import build_loop
from graftwork.assembly.providers import Assembly
from graftwork.assembly.startup import serve
from graftwork.ranks.adapters import LeadingAdapters
from graftwork.ranks.calls import SharedCalls
from graftwork.ranks.channel import RankFailure
from graftwork.ranks.keeper import start_followers
from graftwork.ranks.member import Member
from graftwork.ranks.mesh import Mesh
from graftwork.ranks.parcels import LeadingParcels
from graftwork.ranks.partners import Partners
from graftwork.ranks.steps import LeadingSteps
from graftwork.ranks.tiers import LeadingMover
from graftwork.registry import Setup
from graftwork.runner.control import Control
from graftwork.runner.loop import StepLoop
from graftwork.runner.stages import Stages
from graftwork.runner.watchdog import Watchdog
from graftwork.scheduler import Scheduler
from graftwork.transport.link import Link
from graftwork.transport.messages import Failed, FromLoop, ToLoop, sendable

logger = logging.getLogger("graftwork")

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 1.0


def lead(
    setup: Setup,
    link: Link[FromLoop, ToLoop],
    directory: Path,
    dp_rank: int,
    once_ready: Callable[[], None],
) -> None:
    member = Member(setup, directory, dp_rank, rank=0)
    with closing(member.launcher):
        start_followers(setup, member.launcher, directory, dp_rank)
        with closing(_Lookout(member, link)) as lookout:
            try:
                serve(setup, link, dp_rank, once_ready, partial(_start, member, dp_rank))
            except RankFailure as failure:
                # The cause is mostly a rank's end, which the lookout can name.
                if not lookout.reported.wait(_GRACE_SECONDS):
                    logger.exception("The ranks are out of step.")
                    link.send(Failed(sendable(str(failure)), misconfigured=False))


def _start(
    member: Member,
    dp_rank: int,
    setup: Setup,
    platform: Platform,
    link: Link[FromLoop, ToLoop],
    watchdog: Watchdog,
    cleanup: ExitStack,
) -> StepLoop:
    try:
        member.join()
        mesh = Mesh(setup, member, platform, dp_rank, cleanup)
        assembly = Assembly(setup, mesh.part)
        device = DeviceHalf(setup, assembly, platform, cleanup)
        mesh.everyone.verdicts(None)  # Not ready until all are.
    except RuntimeError as error:
        raise RankFailure(f"{name_failure(error)}: {error}") from error
    steps = LeadingSteps(mesh, device.runner)
    partners = Partners(link, mesh.partners) if mesh.partners else None
    if adapters := device.runner.adapters:
        adapters.backend = LeadingAdapters(adapters.backend, mesh.channel)
    if device.tier:
        device.tier.mover = LeadingMover(device.tier, mesh.channel, steps)
    if device.parcels:
        device.parcels.launch = LeadingParcels(device.parcels, mesh, steps, device.runner).launch

    def share_steps(scheduler: Scheduler, stages: Stages) -> None:
        steps.attach(scheduler, device.steps, stages)
        if partners:
            partners.attach(scheduler, stages, device.runner.replayer)

    def share_calls(scheduler: Scheduler, control: Control) -> None:
        control.handlers |= SharedCalls(mesh, scheduler).wrap(control.handlers)
        if partners:
            control.may_finish = lambda: partners.all_at_rest

    link = partners or link
    return build_loop(
        setup, assembly, device, link, watchdog, cleanup, dp_rank, share_steps, share_calls
    )


class _Lookout:
    """Reports a lost rank from its own thread, as the loop may be idle or stuck in a collective."""

    def __init__(self, member: Member, link: Link[FromLoop, ToLoop]) -> None:
        self._member = member
        self._link = link
        self.reported = threading.Event()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="graftwork-ranks", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            if fate := self._member.launcher.lost():
                self._link.send(self._member.last_words() or Failed(fate, misconfigured=False))
                self.reported.set()
                self._member.launcher.close()
                return
