"""Starts a replica's ranks on a node. Without their leader, it reports the first that ends."""

import sys
from contextlib import closing
from pathlib import Path

from graftwork.api import Launcher
from graftwork.frontend.hosts import POLL_SECONDS
from graftwork.ranks.last_words import last_words
from graftwork.registry import Setup
from graftwork.registry.nodes import build_launcher, local_ranks
from graftwork.transport.link import Link
from graftwork.transport.messages import Failed, FromLoop, ToLoop


def start_followers(setup: Setup, launcher: Launcher, directory: Path, dp_rank: int) -> None:
    command = [sys.executable, "-P", "-m", "graftwork.ranks", str(directory), str(dp_rank)]
    launcher.start(command, [rank for rank in local_ranks(setup, dp_rank) if rank])


def keep(setup: Setup, link: Link[FromLoop, ToLoop], directory: Path, dp_rank: int) -> None:
    with closing(build_launcher(setup, directory, dp_rank)) as launcher:
        start_followers(setup, launcher, directory, dp_rank)
        while not link.receive(POLL_SECONDS):  # Nothing comes but `Stop`.
            if fate := launcher.lost():
                link.send(last_words(directory) or Failed(fate, misconfigured=False))
                return
