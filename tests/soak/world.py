"""What the soak's users and operators share: the server, and what it may be serving."""

import itertools
import threading
from collections import Counter
from contextlib import contextmanager

from tests.support.adapters import MIXED, write_mixed
from tests.support.reference import Reference
from tests.support.speculation import write_near_copy

# An adapter of the vocabulary would fit only one version of the weights.
ADAPTERS = {name: config for name, config in MIXED.items() if name != "vocabulary"}
NUM_CHECKPOINTS = 3


class Timeline:
    """The values of something that one thread changes while others use it."""

    def __init__(self, first):
        self._values = [first]
        self.now = 0
        """Read it before a request, and give it to `since` afterwards."""

    @contextmanager
    def changing_to(self, value):
        self._values.append(value)
        yield
        self.now = len(self._values) - 1

    def since(self, then):
        return set(self._values[then:])


class World:
    def __init__(self, base, make_folder):
        self.checkpoints = [
            write_near_copy(make_folder("weights"), base, noise=0.05 * index)
            for index in range(NUM_CHECKPOINTS)
        ]
        self.references = [
            write_mixed(Reference(path), make_folder("adapters"), ADAPTERS)
            for path in self.checkpoints
        ]
        """By checkpoint and adapter."""
        self.version = Timeline(0)
        """Its checkpoint is the remainder by their number."""
        self.adapters = {name: Timeline(name) for name in ADAPTERS}
        """By name, the adapter that has it, or None."""
        self.aborting = Timeline(False)
        self.serials = itertools.count()
        self.done = threading.Event()
        self.tally = Counter()
        self._counting = threading.Lock()

    def adapter_path(self, adapter):
        return self.references[0][adapter].path

    def count(self, **amounts):
        with self._counting:
            self.tally.update({name: int(amount) for name, amount in amounts.items()})
