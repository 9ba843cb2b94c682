"""One process's place among the ranks of its replica."""

from contextlib import ExitStack
from pathlib import Path

import msgspec

from graftwork.api import Launcher, LauncherContext, Platform
from graftwork.ranks.channel import Channel
from graftwork.ranks.collectives import Collectives, host_group
from graftwork.registry import Setup
from graftwork.registry.settings import ReplicaOptions
from graftwork.transport.messages import Failed

_LAST_WORDS = "last words"


class Member:
    ranks: Collectives
    channel: Channel

    def __init__(self, setup: Setup, directory: Path, rank: int) -> None:
        size = setup.get(ReplicaOptions).num_ranks
        self._context = LauncherContext(rank=rank, size=size, directory=directory)
        self.launcher: Launcher = setup.build(setup.choose("launcher"), self._context)
        self._rendezvous = self.launcher.rendezvous()

    def join(self, platform: Platform, cleanup: ExitStack) -> None:
        """Waits for all the others."""
        host = host_group(self._rendezvous, self._context.rank, self._context.size)
        self.channel = Channel(host)
        self.ranks = Collectives(platform, self._rendezvous, host)
        cleanup.callback(self.ranks.close)

    def leave_word(self, failure: Failed) -> None:
        """Only the first is kept, since the others' failures follow from it."""
        encoded = msgspec.json.encode(failure).decode()
        self._rendezvous.store.compare_set(_LAST_WORDS, "", encoded)

    def last_words(self) -> Failed | None:
        store = self._rendezvous.store
        if not store.check([_LAST_WORDS]):
            return None
        return msgspec.json.decode(store.get(_LAST_WORDS), type=Failed)
