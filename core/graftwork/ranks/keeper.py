"""Starts the ranks of a node other than 0, and reports the first that ends."""

import sys
from contextlib import closing
from pathlib import Path

from graftwork.frontend.hosts import POLL_SECONDS
from graftwork.ranks.last_words import last_words
from graftwork.registry import Setup
from graftwork.registry.nodes import build_launcher
from graftwork.transport.link import Link
from graftwork.transport.messages import Failed, FromLoop, ToLoop


def keep(setup: Setup, link: Link[FromLoop, ToLoop], directory: Path) -> None:
    with closing(build_launcher(setup, directory, rank=None)) as launcher:
        launcher.start([sys.executable, "-P", "-m", "graftwork.ranks", str(directory), "0"])
        while not link.receive(POLL_SECONDS):  # Nothing comes but `Stop`.
            if fate := launcher.lost():
                link.send(last_words(directory) or Failed(fate, misconfigured=False))
                return
