"""Node 0, which takes the others with it. Only a dispatcher can go on without one of them."""

import logging

from graftwork.api import EngineError
from graftwork.frontend.hosts import POLL_SECONDS, ProcessHost
from graftwork.frontend.nodes.meeting import Ended, Leaving, Meeting, Serving
from graftwork.registry import Setup
from graftwork.registry.settings import ReplicaOptions
from graftwork.transport.messages import Failed, FromLoop, Ready

logger = logging.getLogger("graftwork")


class LeadingHost(ProcessHost):
    def __init__(self, setup: Setup) -> None:
        self._meeting = Meeting(setup)
        self._failure: Failed | None = None
        self._has_dispatcher = setup.get(ReplicaOptions).num_replicas > 1
        self._is_serving = False
        try:
            super().__init__(setup, self._meeting.directory)
        except BaseException as error:
            self._meeting.end(self._meeting.own_failure(error))
            raise

    def receive(self, timeout: float = POLL_SECONDS) -> list[FromLoop]:
        is_placed = self._has_dispatcher  # Its failures name their node already.
        try:
            messages = super().receive(timeout)
        except EngineError as error:
            messages = [self._meeting.own_failure(error)]
            is_placed = True
        self._hear_others()  # First, since a failure here mostly follows from theirs.
        for message in messages:
            if isinstance(message, Failed) and not self._failure:
                self._failure = message if is_placed else self._meeting.own_failure(message)
        if not self._failure:
            return messages
        return [
            *(message for message in messages if not isinstance(message, Failed)),
            self._failure,
        ]

    def wait_until_ready(self) -> Ready:
        ready = super().wait_until_ready()
        self._meeting.send(Serving())
        self._is_serving = True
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
            case node, Ended() as ended if self._has_dispatcher and self._is_serving:
                self._meeting.send(ended, only_to=node)
            case node, Ended(failure):
                stopped = Failed(f"Node {node} was stopped.", misconfigured=False)
                self._failure = self._failure or failure or stopped
