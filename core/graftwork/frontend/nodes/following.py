"""A node other than 0. It has ranks and no front end, and lasts as long as node 0's engine."""

import logging
import os
import threading
import time

from graftwork.api import EngineError, Follower
from graftwork.frontend.hosts import POLL_SECONDS, STOP_SECONDS, ProcessHost
from graftwork.frontend.nodes.meeting import Ended, Leaving, Meeting, Serving
from graftwork.registry import Setup
from graftwork.registry.conflicts import refuse_conflicts
from graftwork.transport.messages import Failed

logger = logging.getLogger("graftwork")


class FollowingNode(Follower):
    def __init__(self, setup: Setup) -> None:
        refuse_conflicts(setup)
        self._meeting = Meeting(setup)
        try:
            setup = Setup({**setup.given, "random_seed": self._meeting.random_seed})
            self._host = ProcessHost(setup, self._meeting.directory)
        except BaseException as error:
            self._meeting.end(self._meeting.own_failure(error))
            raise
        self._pid = os.getpid()
        self._failure: Failed | None = None
        self._is_ready = self._must_leave = False
        self._ended = threading.Event()
        threading.Thread(target=self._run, name="graftwork-node", daemon=True).start()

    @property
    def is_serving(self) -> bool:
        return self._is_ready and not self._ended.is_set()

    def wait(self, timeout: float | None = None) -> bool:
        if not self._ended.wait(timeout):
            return False
        if self._failure:
            raise self._failure.as_error()
        return True

    def close(self, timeout: float = 0) -> None:
        if os.getpid() != self._pid:  # A fork has the finalizer, and none of the ranks.
            return
        try:
            if self.is_serving and timeout:
                self._meeting.send(Leaving())
                self._ended.wait(timeout)
        finally:
            self._must_leave = True
            self._ended.wait()

    def _run(self) -> None:
        try:
            self._failure = self._follow()
        finally:
            self._host.stop(patient=False)
            self._meeting.end(self._failure)
            self._ended.set()

    def _follow(self) -> Failed | None:
        """Node 0 has the last word: ranks also end here because it is stopping in good order."""
        own, deadline = None, float("inf")
        while not self._must_leave and time.monotonic() < deadline:
            match self._meeting.receive(POLL_SECONDS)[1]:
                case Serving():
                    logger.info("The ranks here are ready. Node 0 takes the requests.")
                    self._is_ready = True
                case Ended(failure):
                    return failure
            if not own and (own := self._own_failure()):
                self._meeting.send(Ended(own))
                deadline = time.monotonic() + 2 * STOP_SECONDS
        return own

    def _own_failure(self) -> Failed | None:
        try:
            failures = [one for one in self._host.receive(0) if isinstance(one, Failed)]
        except EngineError as error:
            return self._meeting.own_failure(error)
        return self._meeting.own_failure(failures[0]) if failures else None


def follow_as_engine(setup: Setup) -> FollowingNode:
    """Blocks to the end, or with SGLang's variable for that, until the model is ready."""
    blocks = os.environ.get("SGLANG_BLOCK_NONZERO_RANK_CHILDREN") != "0"
    node = FollowingNode(setup)
    try:
        while not node.wait(POLL_SECONDS) and (blocks or not node.is_serving):
            pass
    except BaseException:
        node.close(STOP_SECONDS)
        raise
    return node
