"""Has every rank take part in the control calls that touch weights or memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

from graftwork.api import RequestError
from graftwork.ranks.channel import RankFailure
from graftwork.ranks.mesh import Mesh
from graftwork.ranks.messages import CheckGate, Finish, Perform
from graftwork.runner.control import Handlers, Later, attempt
from graftwork.runner.rollouts.memory import BUSY
from graftwork.scheduler import Scheduler
from graftwork.transport import commands

_Handler = Callable[[Any], Any]


class SharedCalls:
    """Replicas that share experts handle a call in the same turn, and reach one verdict."""

    def __init__(self, mesh: Mesh, scheduler: Scheduler) -> None:
        self._channel, self._everyone, self._partners = mesh.channel, mesh.everyone, mesh.partners
        self._scheduler = scheduler

    def wrap(self, own: Handlers) -> Handlers:
        ways: dict[type, Callable[[_Handler, Any], Any]] = {
            commands.UpdateFromDisk: self._together,
            commands.UpdateFromFile: self._together,
            commands.UpdateFromGroup: self._together,
            commands.ResumeMemory: self._together,
            commands.LeaveGroup: self._together,
            commands.JoinGroup: self._join,
            commands.ReleaseMemory: self._release,
        }
        return {kind: partial(way, own[kind]) for kind, way in ways.items()}

    def _together(self, handler: _Handler, command: commands.Command) -> Any:
        """If any rank refuses an update, none goes on to write."""
        self._channel.send(Perform(command))
        reply = attempt(0, partial(handler, command))
        if refusals := self._conclude(reply.refusal):
            raise RequestError(explain(refusals))
        if isinstance(reply.value, Later):
            return Later(partial(self._finish, reply.value))
        return reply.value

    def _finish(self, later: Later) -> Any:
        self._channel.send(Finish())
        reply = attempt(0, later.finish)
        refusals = self._conclude(reply.refusal)
        if reply.refusal:  # Then the leader serves nothing until those weights are written.
            raise RequestError(reply.refusal)
        if refusals:
            raise RankFailure(f"The ranks' weights now differ. {explain(refusals)}")
        return reply.value

    def _join(self, handler: _Handler, command: commands.JoinGroup) -> str:
        first, end = command.rank_offset, command.rank_offset + self._channel.size
        if end > command.world_size:
            raise RequestError(
                f"Each of the {self._channel.size} ranks joins, from rank_offset={first}, so "
                f"world_size must be at least {end}, not {command.world_size}."
            )
        self._together(handler, command)
        return f"Joined the group {command.group_name!r} as ranks {first} to {end - 1}."

    def _release(self, handler: _Handler, command: commands.ReleaseMemory) -> None:
        at_rest = self._scheduler.at_rest
        if self._partners and self._partners.least([at_rest]) == [0]:
            raise RequestError(BUSY)
        handler(command)  # First, as only the leader knows whether requests are running.
        self._channel.send(Perform(command))
        if refusals := self._conclude(None):
            raise RankFailure(f"Only some ranks have released their memory. {explain(refusals)}")

    def _conclude(self, refusal: str | None) -> dict[int, str]:
        """The refusals. Ranks hold different weights, so others may lack some when this has all."""
        refusals, gate = self._everyone.verdicts(refusal), self._scheduler.gate
        self._channel.send(CheckGate())
        own = gate.stops.get("memory")
        if (lacking := self._everyone.verdicts(own)) and not own:
            gate.close("ranks", explain(lacking))
        else:
            gate.open("ranks")
        return refusals


def explain(refusals: dict[int, str]) -> str:
    rank, refusal = next(iter(refusals.items()))
    return f"Rank {rank}: {refusal}" if rank else refusal
