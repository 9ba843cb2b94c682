"""Has every rank take part in the control calls that touch weights or memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

from graftwork.api import RequestError
from graftwork.ranks.channel import Channel, RankFailure
from graftwork.ranks.messages import Finish, Perform
from graftwork.runner.control import Handlers, Later, attempt
from graftwork.transport import commands

_Handler = Callable[[Any], Any]


class SharedCalls:
    def __init__(self, channel: Channel, size: int) -> None:
        self._channel = channel
        self._size = size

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
        if refusals := self._channel.verdicts(reply.refusal):
            raise RequestError(explain(refusals))
        if isinstance(reply.value, Later):
            return Later(partial(self._finish, reply.value))
        return reply.value

    def _finish(self, later: Later) -> Any:
        self._channel.send(Finish())
        reply = attempt(0, later.finish)
        refusals = self._channel.verdicts(reply.refusal)
        if reply.refusal:  # Then the leader serves nothing until those weights are written.
            raise RequestError(reply.refusal)
        if refusals:
            raise RankFailure(f"The ranks' weights now differ. {explain(refusals)}")
        return reply.value

    def _join(self, handler: _Handler, command: commands.JoinGroup) -> str:
        first, end = command.rank_offset, command.rank_offset + self._size
        if end > command.world_size:
            raise RequestError(
                f"Each of the {self._size} ranks joins, from rank_offset={first}, so world_size "
                f"must be at least {end}, not {command.world_size}."
            )
        self._together(handler, command)
        return f"Joined the group {command.group_name!r} as ranks {first} to {end - 1}."

    def _release(self, handler: _Handler, command: commands.ReleaseMemory) -> None:
        handler(command)  # First, as only the leader knows whether requests are running.
        self._channel.send(Perform(command))
        if refusals := self._channel.verdicts(None):
            raise RankFailure(f"Only some ranks have released their memory. {explain(refusals)}")


def explain(refusals: dict[int, str]) -> str:
    rank, refusal = next(iter(refusals.items()))
    return f"Rank {rank}: {refusal}" if rank else refusal
