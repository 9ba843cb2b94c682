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

from graftwork.api import ConfigurationError, name_failure
from graftwork.assembly.device import DeviceHalf
from graftwork.assembly.loop import rollout_handlers
from graftwork.assembly.providers import Assembly
from graftwork.assembly.startup import build_platform
from graftwork.ranks.adapters import FollowingAdapters
from graftwork.ranks.channel import AlteredMessage, Channel, RankFailure
from graftwork.ranks.member import Member
from graftwork.ranks.mesh import Mesh
from graftwork.ranks.messages import (
    CheckGate,
    Finish,
    Load,
    Order,
    Pages,
    Parcel,
    Perform,
    Seat,
    Step,
    Transfer,
    Unload,
)
from graftwork.ranks.parcels import FollowingParcels
from graftwork.ranks.steps import SharedSteps
from graftwork.registry import Setup
from graftwork.runner.control import Handlers, Later, attempt
from graftwork.scheduler.gate import Gate
from graftwork.transport.commands import Command, JoinGroup
from graftwork.transport.messages import Failed, sendable

logger = logging.getLogger("graftwork")


def follow(
    setup: Setup, directory: Path, dp_rank: int, rank: int, once_ready: Callable[[], None]
) -> None:
    """Returns only on a failure, which the leader then reports."""
    member = Member(setup, directory, dp_rank, rank)
    try:
        platform = build_platform(setup, dp_rank, rank)
        with platform.activate(), torch.inference_mode(), ExitStack() as cleanup:
            member.join()
            mesh = Mesh(setup, member, platform, dp_rank, cleanup)
            assembly = Assembly(setup, mesh.part)
            device = DeviceHalf(setup, assembly, platform, cleanup)
            # It never gets a request, so the calls find nothing to wait for or to retract.
            idle = assembly.scheduler(
                device.scheduling, device.cache, device.num_pages, device.sizes
            )
            handlers = rollout_handlers(setup, idle, device.warmup, cleanup, device.tier)
            follower = _Follower(mesh, device, handlers, idle.gate)
            once_ready()
            mesh.everyone.verdicts(None)
            while True:
                follower.obey(member.channel.receive())
    except AlteredMessage as error:
        member.leave_word(Failed(str(error), misconfigured=False))
    except RankFailure:
        return  # Another rank has gone, and that is the news.
    except ConfigurationError as error:
        member.leave_word(Failed.of(error))
    except Exception as error:
        logger.exception("Rank %d has failed.", rank)
        message = f"Rank {rank} failed with {name_failure(error)}: {error}"
        member.leave_word(Failed(sendable(message), misconfigured=False))


class _Follower:
    def __init__(self, mesh: Mesh, device: DeviceHalf, handlers: Handlers, gate: Gate) -> None:
        self._channel, self._everyone = mesh.channel, mesh.everyone
        self._runner = runner = device.runner
        self._steps = SharedSteps(mesh, runner)
        self._tier = device.tier
        self._parcels = FollowingParcels(device.parcels, mesh, runner) if device.parcels else None
        self._handlers = handlers
        self._gate = gate
        self._adapters = FollowingAdapters(runner.adapters.backend) if runner.adapters else None
        self._waiting = deque[Later]()

    def obey(self, order: Order) -> None:
        adapters = self._adapters
        match order:
            case Step(plan):
                if adapters:
                    adapters.translate(plan)
                self._steps.launch(plan)
            case Pages(plan):
                self._runner.tables.update(plan)
            case Perform(command):
                later = _answer(self._everyone, partial(self._perform, command))
                if isinstance(later, Later):
                    self._waiting.append(later)
            case Finish():
                _answer(self._everyone, self._waiting.popleft().finish)
            case CheckGate():
                self._everyone.verdicts(self._gate.refusal)
            case Transfer(orders) if self._tier is not None:
                self._channel.report(self._tier.mover.run(orders))
            case Parcel() if self._parcels:
                self._parcels.obey(order)
            case Load() if adapters:
                _answer(self._channel, partial(adapters.load, order))
            case Seat() if adapters:
                adapters.seat(order)
            case Unload() if adapters:
                adapters.unload(order)

    def _perform(self, command: Command) -> Any:
        if isinstance(command, JoinGroup):
            command = replace(command, rank_offset=command.rank_offset + self._channel.rank)
        return self._handlers[type(command)](command)


def _answer(among: Channel, work: Callable[[], Any]) -> Any:
    """What `work` gives, unless any rank has refused."""
    reply = attempt(0, work)
    return None if among.verdicts(reply.refusal) else reply.value
