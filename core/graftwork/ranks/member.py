"""One process's place among the ranks of its replica."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from graftwork.api import Rendezvous
from graftwork.ranks.channel import Channel
from graftwork.ranks.collectives import section
from graftwork.ranks.last_words import last_words, leave_word
from graftwork.registry import Setup
from graftwork.registry.nodes import build_launcher
from graftwork.registry.settings import ReplicaOptions
from graftwork.transport.messages import Failed

_DOUBT_SECONDS = 0.5
"""A collective also fails when another rank has been killed, and that should be heard of first."""


class Member:
    channel: Channel

    def __init__(self, setup: Setup, directory: Path, dp_rank: int, rank: int) -> None:
        self._directory = directory
        self._dp_rank, self._rank = dp_rank, rank
        self._size = setup.get(ReplicaOptions).num_ranks
        self.launcher = build_launcher(setup, directory, dp_rank, rank)
        self._context = self.launcher.context
        self._of_engine = self.launcher.rendezvous()
        self.rendezvous = self.among(1)

    def among(self, count: int) -> Rendezvous:
        """For the ranks of this replica's group, when replicas are taken `count` at a time."""
        first, size = self._dp_rank // count * count * self._size, count * self._size
        rendezvous = section(self._of_engine, f"{size} from {first}")
        here = self._context.node.share(self._context.size)
        if first in here and first + size - 1 in here:
            return Rendezvous(store=rendezvous.store, address="127.0.0.1")
        return rendezvous

    def join(self) -> None:
        """Waits for all the others."""
        with self.deadline():
            self.channel = Channel(self.rendezvous, self._rank, self._size, "replica")

    def leave_word(self, failure: Failed) -> None:
        if not failure.misconfigured:
            time.sleep(_DOUBT_SECONDS)
        leave_word(self._directory, failure)

    def last_words(self) -> Failed | None:
        return last_words(self._directory)

    @contextmanager
    def deadline(self) -> Iterator[None]:
        """A firewall may let the nodes meet and not their ranks, whose group has no timeout."""
        timer = threading.Timer(self._context.timeout, self._give_up)
        timer.daemon = True
        if self._context.rank and self._context.node.count > 1:
            timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _give_up(self) -> None:
        message = (
            f"Rank {self._rank}, at {self._of_engine.address}, did not reach the others within "
            f"dist_timeout ({self._context.timeout:g} s). Open every TCP port between the nodes."
        )
        self.leave_word(Failed(message, misconfigured=False))
        os._exit(1)
