"""Answers the front end's calls, between steps."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from graftwork.api import ConfigurationError, RequestError
from graftwork.scheduler import Scheduler
from graftwork.transport.commands import Continue, FlushCache, Pause
from graftwork.transport.messages import Call, Reply, RequestSpec

logger = logging.getLogger("graftwork")

Handlers = Mapping[type, Callable[[Any], Any]]
"""By type of command. A handler returns its answer or a `Later`, or raises `RequestError`."""


@dataclass(frozen=True)
class Later:
    """The rest of a command, to run once earlier requests have ended or been paused."""

    finish: Callable[[], Any]


class Control:
    """Requests that arrive while a command waits are held behind it, so that it can't starve."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.handlers: dict[type, Callable[[Any], Any]] = {
            FlushCache: lambda _: scheduler.flush_cache(),
            Pause: self._pause,
            Continue: lambda _: scheduler.gate.open("pause"),
        }
        self._waiting: list[tuple[int, Later]] = []
        self._held: list[str] = []

    def admit(self, spec: RequestSpec) -> None:
        self._scheduler.add(spec, held=bool(self._waiting))
        if self._waiting:
            self._held.append(spec.id)

    def call(self, call: Call) -> list[Reply]:
        """Run a command, with no step in flight, and return the replies that are now due."""
        replies = self.settle()
        reply = _attempt(call.id, partial(self.handlers[type(call.command)], call.command))
        if isinstance(reply.value, Later):
            self._waiting.append((call.id, reply.value))
        else:
            replies.append(reply)
        return replies + self.settle()

    def settle(self) -> list[Reply]:
        """Finish the commands that wait, if they can be."""
        if not (self._waiting and self._scheduler.at_rest):
            return []
        replies = [_attempt(call_id, later.finish) for call_id, later in self._waiting]
        for request_id in self._held:
            self._scheduler.unhold(request_id)
        self._waiting, self._held = [], []
        return replies

    def _pause(self, command: Pause) -> None:
        self._scheduler.gate.close("pause")
        if command.mode == "abort":
            self._scheduler.abort_all()
        elif command.mode == "retract":
            self._scheduler.retract_all()


def _attempt(call_id: int, work: Callable[[], Any]) -> Reply:
    try:
        return Reply(call_id, work())
    except (RequestError, ConfigurationError) as error:
        refusal = str(error)
    except Exception as error:
        logger.exception("A call has failed.")
        refusal = f"The call failed with {type(error).__name__}: {error}"
    return Reply(call_id, refusal=sendable(refusal))


def sendable(text: str) -> str:
    """Another's message, cut short and without the lone surrogates that no link can carry."""
    return text[:2000].encode(errors="replace").decode()
