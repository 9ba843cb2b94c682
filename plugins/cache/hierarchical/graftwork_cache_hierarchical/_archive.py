"""Moves pages between host slots and storage, on threads of its own."""

import logging
import math
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import numpy as np

from graftwork.api import PageStorage
from graftwork_cache_hierarchical._format import BadPage, key_of, pack, unpack
from graftwork_cache_hierarchical._layout import Layout
from graftwork_cache_hierarchical._orders import Order

logger = logging.getLogger("graftwork")

PAUSE_SECONDS = 2.0
_WARNING_SECONDS = 60.0


class _Lane:
    """After a failure it leaves the storage alone for a while, or each order would time out."""

    def __init__(self, verb: str, num_threads: int) -> None:
        self.threads = ThreadPoolExecutor(num_threads, f"graftwork-storage-{verb}")
        self._verb = verb
        self._paused_until = -math.inf
        self._quiet_until = -math.inf

    def submit(self, work: Iterator[int]) -> Future[int]:
        """`work` yields numbers of pages as they succeed. The result is their sum."""
        return self.threads.submit(self._attempt, work)

    def _attempt(self, work: Iterator[int]) -> int:
        done = 0
        try:
            while time.monotonic() >= self._paused_until and (more := next(work, 0)):
                done += more
        except BadPage as fault:
            self._warn(f"A stored page {fault}")
        except Exception as error:  # Not even a faulty storage plugin may cost more than a miss.
            self._paused_until = time.monotonic() + PAUSE_SECONDS
            self._warn(f"The KV storage failed to {self._verb} ({type(error).__name__}: {error})")
        return done

    def _warn(self, cause: str) -> None:
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + _WARNING_SECONDS
            logger.warning("%s. Such pages are recomputed. This is said once a minute.", cause)


class Archive:
    def __init__(self, storage: PageStorage, host: Layout) -> None:
        self._storage = storage
        self._blocks = host.blocks
        self._page_bytes = sum(block.shape[1] for block in host.blocks)
        self._readers = _Lane("read", 8)
        self._writer = _Lane("write", 1)  # One, so that `clear` follows every earlier write.

    def start(self, identity: bytes, order: Order) -> Future[int]:
        if order.kind == "clear":
            return self._writer.threads.submit(self._clear)
        if order.kind == "store":
            return self._writer.submit(self._store(identity, order))
        read = self._probe if order.kind == "probe" else self._fetch
        return self._readers.submit(read(identity, order))

    def close(self) -> None:
        for lane in (self._readers, self._writer):
            lane.threads.shutdown(wait=False, cancel_futures=True)
        self._storage.close()

    def _probe(self, identity: bytes, order: Order) -> Iterator[int]:
        yield self._storage.count(list(map(partial(key_of, identity), order.names)))

    def _fetch(self, identity: bytes, order: Order) -> Iterator[int]:
        for name, slot in zip(order.names, order.slots, strict=True):
            if (value := self._storage.read(key_of(identity, name))) is None:
                return
            payload = np.frombuffer(unpack(identity, name, self._page_bytes, value), np.uint8)
            for block in self._blocks:
                block[slot], payload = payload[: block.shape[1]], payload[block.shape[1] :]
            yield 1

    def _store(self, identity: bytes, order: Order) -> Iterator[int]:
        # The last goes first, so that a full storage drops a prefix from its end.
        for name, slot in zip(reversed(order.names), reversed(order.slots), strict=True):
            rows = [block[slot].data for block in self._blocks]
            self._storage.write(key_of(identity, name), pack(identity, name, rows))
            yield 1

    def _clear(self) -> int:
        try:
            self._storage.clear()
        except Exception as error:
            logger.warning("The KV storage could not be cleared: %s", error)
            return 0
        return 1
