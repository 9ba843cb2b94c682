"""Brings a new request's pages from storage to host memory."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from graftwork_cache_hierarchical._ledger import Ledger
from graftwork_cache_hierarchical._options import PrefetchSettings
from graftwork_cache_hierarchical._orders import Order
from graftwork_cache_hierarchical._slots import Slots

# A request whose time runs out keeps the batches that have arrived.
_BATCH_PAGES = 16


@dataclass
class _Job:
    chain: Sequence[bytes]
    missing: list[bytes]
    request_ids: list[str] = field(default_factory=list)
    num_open: int = 1


class Prefetcher:
    """It probes first, so that a miss takes no slot from a useful page."""

    def __init__(
        self, slots: Slots, ledger: Ledger, policy: str, settings: PrefetchSettings, page_size: int
    ) -> None:
        self._slots = slots
        self._ledger = ledger
        self._policy = policy
        self._settings = settings
        self._page_size = page_size
        self._jobs: dict[bytes, _Job] = {}
        """By the name of the last page, which stands for all before it."""
        self._deadlines: dict[str, float] = {}

    def prepare(self, request_id: str, names: Sequence[bytes]) -> bool:
        missing = list(names[len(self._slots.leading(names)) :])
        num_tokens, settings = len(missing) * self._page_size, self._settings
        if not missing or num_tokens < settings.prefetch_threshold:
            return True
        if not (job := self._jobs.get(names[-1])):
            job = self._jobs[names[-1]] = _Job(names, missing)
            self._ledger.give(Order("probe", names=missing), partial(self._probed, job))
        if self._policy == "best_effort":
            return True
        patience = settings.prefetch_timeout_per_ki_token * num_tokens / 1024
        patience += settings.prefetch_timeout_base if self._policy == "timeout" else math.inf
        self._deadlines[request_id] = time.monotonic() + patience
        job.request_ids.append(request_id)
        return False

    def take_prepared(self) -> list[str]:
        now = time.monotonic()
        due = [request_id for request_id, deadline in self._deadlines.items() if deadline <= now]
        for request_id in due:
            del self._deadlines[request_id]
        return due

    def forget(self, request_id: str) -> None:
        self._deadlines.pop(request_id, None)

    def clear(self) -> None:
        """What is on its way may come from other weights."""
        self._jobs.clear()
        self._deadlines = dict.fromkeys(self._deadlines, 0.0)

    def _probed(self, job: _Job, found: int) -> None:
        if self._is_live(job) and not self._ledger.is_backed_up("fetch"):
            names = [name for name in job.missing[:found] if name not in self._slots.by_name]
            slots = self._slots.take(len(names), keep=set(job.chain))
            for start in range(0, len(slots), _BATCH_PAGES):
                batch = slots[start : start + _BATCH_PAGES]
                order = Order("fetch", slots=batch, names=names[start : start + len(batch)])
                self._ledger.give(order, partial(self._fetched, job, order))
                job.num_open += 1
        self._count_down(job)

    def _fetched(self, job: _Job, order: Order, good: int) -> None:
        for name, slot in zip(order.names[:good], order.slots, strict=False):
            if self._is_live(job) and name not in self._slots.by_name:
                self._slots.name(name, slot)
                self._slots.fetched.add(slot)
        self._count_down(job)

    def _count_down(self, job: _Job) -> None:
        job.num_open -= 1
        if job.num_open or not self._is_live(job):
            return
        del self._jobs[job.chain[-1]]
        self._slots.touch(job.chain)
        for request_id in self._deadlines.keys() & job.request_ids:
            self._deadlines[request_id] = 0.0

    def _is_live(self, job: _Job) -> bool:
        return self._jobs.get(job.chain[-1]) is job
