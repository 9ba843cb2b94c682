"""Answers the front end's calls, between steps."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from graftwork.api import ConfigurationError, EngineError, RequestError, name_failure
from graftwork.scheduler import Scheduler
from graftwork.transport.commands import ClearStorage, Continue, FlushCache, Pause
from graftwork.transport.messages import Call, Ending, Reply, RequestSpec, sendable

logger = logging.getLogger("graftwork")

Handlers = Mapping[type, Callable[[Any], Any]]
"""By type of command. A handler gives its answer, a `Later` or a `Pending`, or raises."""


@dataclass(frozen=True)
class Later:
    """The rest of a command, to run once earlier requests have ended or been paused."""

    finish: Callable[[], Any]


@dataclass(frozen=True)
class Pending:
    """A command that goes on while steps run. `poll` gives None until it has the answer."""

    poll: Callable[[], Any]


class _Barrier:
    """A `Prerequisite`: requests that arrive while a command waits are held, or it could starve."""

    busy = False

    def __init__(self) -> None:
        self.commands: list[tuple[int, Later]] = []
        """With the id of each one's call."""
        self._held: dict[str, None] = {}

    def prepare(self, spec: RequestSpec) -> bool:
        if self.commands:
            self._held[spec.id] = None
        return not self.commands

    def take_prepared(self) -> list[tuple[str, Ending | None]]:
        if self.commands:
            return []
        held, self._held = self._held, {}
        return list(held.items())

    def forget(self, spec: RequestSpec) -> None:
        self._held.pop(spec.id, None)


class Control:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.handlers: dict[type, Callable[[Any], Any]] = {
            FlushCache: lambda _: scheduler.flush_cache(),
            ClearStorage: _refuse_without_a_tier,
            Pause: self._pause,
            Continue: lambda _: scheduler.gate.open("pause"),
        }
        self.pending: dict[int, Pending] = {}
        """By the id of each one's call."""
        self.chores: list[Callable[[], bool]] = []
        """While one is true, the loop goes on planning although no request runs."""
        self.may_finish: Callable[[], bool] = lambda: scheduler.at_rest
        """Whether no request can be using the weights, so that a `Later` may run."""
        self._barrier = _Barrier()
        scheduler.prerequisites.insert(0, self._barrier)

    @property
    def needs_polling(self) -> bool:
        is_waiting = bool(self.pending or self._barrier.commands)
        return is_waiting or any(is_open() for is_open in self.chores)

    def call(self, call: Call) -> list[Reply]:
        """Run a command, with no step in flight, and return the replies that are now due."""
        replies = self.settle()
        reply = attempt(call.id, partial(self.handlers[type(call.command)], call.command))
        if isinstance(reply.value, Later):
            self._barrier.commands.append((call.id, reply.value))
        elif isinstance(reply.value, Pending):
            self.pending[call.id] = reply.value
        else:
            replies.append(reply)
        return replies + self.settle()

    def settle(self) -> list[Reply]:
        """Finish the commands that wait, if they can be."""
        replies = self._poll() if self.pending else []
        if not (self._barrier.commands and self.may_finish()):
            return replies
        replies += [attempt(call_id, later.finish) for call_id, later in self._barrier.commands]
        self._barrier.commands.clear()
        self._scheduler.take_prepared()
        return replies

    def _poll(self) -> list[Reply]:
        polled = (attempt(call_id, pending.poll) for call_id, pending in self.pending.items())
        replies = [reply for reply in polled if reply.value is not None or reply.refusal]
        for reply in replies:
            del self.pending[reply.id]
        return replies

    def _pause(self, command: Pause) -> None:
        self._scheduler.gate.close("pause")
        if command.mode == "abort":
            self._scheduler.abort_all()
        elif command.mode == "retract":
            self._scheduler.retract_all()


def _refuse_without_a_tier(_: ClearStorage) -> None:
    raise RequestError("There is no storage to clear, as the engine has no cache tier.")


def attempt(call_id: int, work: Callable[[], Any]) -> Reply:
    try:
        return Reply(call_id, work())
    except (RequestError, ConfigurationError, EngineError) as error:
        refusal = str(error)
    except Exception as error:
        logger.exception("A call has failed.")
        refusal = f"The call failed with {name_failure(error)}: {error}"
    return Reply(call_id, refusal=sendable(refusal))
