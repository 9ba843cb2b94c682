"""A rank other than the leader: the device half of a step loop, and no requests of its own."""

import logging
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from graftwork.api import ConfigurationError
from graftwork.ranks.adapters import FollowingAdapters
from graftwork.ranks.channel import RankFailure
from graftwork.ranks.member import Member
from graftwork.ranks.messages import Finish, Load, Order, Pages, Perform, Seat, Step, Unload
from graftwork.ranks.steps import launch_together
from graftwork.registry import Setup
from graftwork.runner.assembly import Assembly
from graftwork.runner.control import Handlers, Later, attempt, sendable
from graftwork.runner.device import DeviceHalf
from graftwork.runner.leader import rollout_handlers
from graftwork.runner.startup import build_platform
from graftwork.transport.commands import Command, JoinGroup
from graftwork.transport.messages import Failed

logger = logging.getLogger("graftwork")


def follow(
    setup: Setup, directory: Path, dp_rank: int, rank: int, once_ready: Callable[[], None]
) -> None:
    """Returns only on a failure, which the leader then reports."""
    member = Member(setup, directory, rank)
    try:
        platform = build_platform(setup, dp_rank, rank)
        with platform.activate(), torch.inference_mode(), ExitStack() as cleanup:
            member.join(platform, cleanup)
            assembly = Assembly(setup, member.ranks)
            device = DeviceHalf(setup, assembly, platform, cleanup)
            # It never gets a request, so the calls find nothing to wait for or to retract.
            idle = assembly.scheduler(
                device.scheduling, device.cache, device.num_pages, device.sizes
            )
            follower = _Follower(
                member, device, rollout_handlers(setup, idle, device.warmup, cleanup)
            )
            once_ready()
            member.channel.verdicts(None)
            while True:
                follower.obey(member.channel.receive())
    except RankFailure:
        return  # Another rank has gone, and that is the news.
    except ConfigurationError as error:
        member.leave_word(Failed(sendable(str(error)), misconfigured=True))
    except Exception as error:
        logger.exception("Rank %d has failed.", rank)
        message = f"Rank {rank} failed with {type(error).__name__}: {error}"
        member.leave_word(Failed(sendable(message), misconfigured=False))


class _Follower:
    def __init__(self, member: Member, device: DeviceHalf, handlers: Handlers) -> None:
        self._member = member
        self._runner = runner = device.runner
        self._handlers = handlers
        self._adapters = FollowingAdapters(runner.adapters.backend) if runner.adapters else None
        self._waiting = deque[Later]()

    def obey(self, order: Order) -> None:
        adapters = self._adapters
        match order:
            case Step(plan):
                if adapters:
                    adapters.translate(plan)
                launch_together(self._member, self._runner, plan)
            case Pages(plan):
                self._runner.tables.update(plan)
            case Perform(command):
                if isinstance(later := self._answer(partial(self._perform, command)), Later):
                    self._waiting.append(later)
            case Finish():
                self._answer(self._waiting.popleft().finish)
            case Load() if adapters:
                self._answer(partial(adapters.load, order))
            case Seat() if adapters:
                adapters.seat(order)
            case Unload() if adapters:
                adapters.unload(order)

    def _perform(self, command: Command) -> Any:
        if isinstance(command, JoinGroup):
            command = replace(command, rank_offset=command.rank_offset + self._member.ranks.rank)
        return self._handlers[type(command)](command)

    def _answer(self, work: Callable[[], Any]) -> Any:
        """What `work` gives, unless any rank has refused."""
        reply = attempt(0, work)
        return None if self._member.channel.verdicts(reply.refusal) else reply.value
