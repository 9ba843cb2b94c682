"""One process's place among the ranks of its replica."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from graftwork.ranks.channel import Channel
from graftwork.ranks.collectives import host_group
from graftwork.ranks.last_words import last_words, leave_word
from graftwork.registry import Setup
from graftwork.registry.nodes import build_launcher
from graftwork.transport.messages import Failed

_DOUBT_SECONDS = 0.5
"""A collective also fails when another rank has been killed, and that should be heard of first."""


class Member:
    channel: Channel

    def __init__(self, setup: Setup, directory: Path, rank: int) -> None:
        self._rank = rank
        self.launcher = build_launcher(setup, directory, rank)
        self._context = self.launcher.context
        self.directory = directory
        self.rendezvous = self.launcher.rendezvous()

    def join(self) -> None:
        """Waits for all the others."""
        with self._deadline():
            host = host_group(self.rendezvous, self._rank, self._context.size)
        self.channel = Channel(host)

    def leave_word(self, failure: Failed) -> None:
        if not failure.misconfigured:
            time.sleep(_DOUBT_SECONDS)
        leave_word(self._context.directory, failure)

    def last_words(self) -> Failed | None:
        return last_words(self._context.directory)

    @contextmanager
    def _deadline(self) -> Iterator[None]:
        """A firewall may let the nodes meet and not their ranks, whose group has no timeout."""
        timer = threading.Timer(self._context.timeout, self._give_up)
        timer.daemon = True
        if self._rank and self._context.node.count > 1:
            timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _give_up(self) -> None:
        message = (
            f"Rank {self._rank}, at {self.rendezvous.address}, did not reach the others within "
            f"dist_timeout ({self._context.timeout:g} s). Open every TCP port between the nodes."
        )
        self.leave_word(Failed(message, misconfigured=False))
        os._exit(1)
