"""The deferred platform for ranks, as a plugin that child processes can import.

Its collectives are queued and recorded with the other work, as NCCL's are. A device gets to its
work unasked, so here a process runs its queue before it waits for another.
"""

import json
import os
from dataclasses import asdict, replace
from functools import partialmethod
from pathlib import Path
from types import SimpleNamespace

from graftwork.api import Rendezvous, hookimpl
from graftwork.ranks.channel import Channel
from graftwork.ranks.collectives import host_group
from tests.support.deferred import Deferred, DeferredPlatform
from tests.support.launch_queue import immediately

KEYWORDS = {"plugins": [__name__], "device": "deferred"}
FOLDER_VARIABLE = "DEFERRED_RANKS_FOLDER"
"""Names where each rank writes its counters."""

_plugin = Deferred()
_LAUNCHED = SimpleNamespace(wait=lambda: None)


class _QueuedGroup:
    def __init__(self, queue, store, rank, size):
        self._queue = queue
        self._group = host_group(Rendezvous(store=store, address="127.0.0.1"), rank, size)
        self._sends = []
        self.rank, self.size = self._group.rank, self._group.size

    def _launch(self, name, *arguments):
        self._queue.launch(lambda: getattr(self._group, name)(*arguments).wait())
        return _LAUNCHED

    allreduce = partialmethod(_launch, "allreduce")
    allgather = partialmethod(_launch, "allgather")
    alltoall_base = partialmethod(_launch, "alltoall_base")
    broadcast = partialmethod(_launch, "broadcast")
    recv = partialmethod(_launch, "recv")

    def send(self, *arguments):
        self._queue.launch(lambda: self._sends.append(self._group.send(*arguments)))
        return _LAUNCHED

    def abort(self):
        pass


class _RankPlatform(DeferredPlatform):
    collectives = "queued"

    def __init__(self, context):
        super().__init__(context, _plugin.counters)
        for name in ("_gather", "_receive"):
            setattr(Channel, name, self._after_the_queue(getattr(Channel, name)))

    def process_group(self, store, rank, size):
        return _QueuedGroup(self._queue, store, rank, size)

    def _after_the_queue(self, wait):
        def wrapped(*arguments):
            self._queue.run()
            path = Path(os.environ[FOLDER_VARIABLE], f"{os.getpid()}.new")
            path.write_text(json.dumps(asdict(self._counters)))
            path.replace(path.with_suffix(".json"))
            with immediately():
                return wait(*arguments)

        return wrapped

    def kv_budget(self, rehearse):
        budget = super().kv_budget(rehearse)
        self._counters.hidden_syncs.clear()  # The largest step is past any recording.
        return budget


def read_counters(folder):
    return [json.loads(path.read_text()) for path in Path(folder).glob("*.json")]


@hookimpl
def graftwork_platforms():
    [provider] = _plugin.graftwork_platforms()
    yield replace(provider, target=_RankPlatform)


@hookimpl
def graftwork_attention_backends():
    yield from _plugin.graftwork_attention_backends()
