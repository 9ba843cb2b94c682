"""Node 0, whose step loop ends if any other node does, and takes them with it."""

import logging

from graftwork.api import EngineError
from graftwork.frontend.hosts import POLL_SECONDS, ProcessHost
from graftwork.frontend.nodes.meeting import Ended, Leaving, Meeting, Serving
from graftwork.registry import Setup
from graftwork.transport.messages import Failed, FromLoop, Ready

logger = logging.getLogger("graftwork")


class LeadingHost(ProcessHost):
    def __init__(self, setup: Setup) -> None:
        self._meeting = Meeting(setup)
        self._failure: Failed | None = None
        try:
            super().__init__(setup, self._meeting.directory)
        except BaseException as error:
            self._meeting.end(self._meeting.own_failure(error))
            raise

    def receive(self, timeout: float = POLL_SECONDS) -> list[FromLoop]:
        try:
            messages = super().receive(timeout)
        except EngineError as error:
            messages = [Failed(str(error), misconfigured=False)]
        self._hear_others()  # First, since a failure here mostly follows from theirs.
        for message in messages:
            if isinstance(message, Failed):
                self._failure = self._failure or self._meeting.own_failure(message)
        if not self._failure:
            return messages
        return [
            *(message for message in messages if not isinstance(message, Failed)),
            self._failure,
        ]

    def wait_until_ready(self) -> Ready:
        ready = super().wait_until_ready()
        self._meeting.send(Serving())
        return ready

    def stop(self, *, patient: bool) -> None:
        if not patient and not self._failure:
            self._failure = Failed("Node 0 has stopped early. Its log says why.", False)
        # The other ranks stay for the loop's last steps. After a failure it may be stuck in one.
        super().stop(patient=not self._failure)
        self._meeting.end(self._failure)

    def _hear_others(self) -> None:
        match self._meeting.receive(0):
            case node, Leaving():
                logger.info("Node %d is leaving, and asks this one to stop.", node)
                self.is_asked_to_stop = True
            case node, Ended(failure):
                stopped = Failed(f"Node {node} was stopped.", misconfigured=False)
                self._failure = self._failure or failure or stopped
