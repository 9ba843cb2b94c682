"""The runner's half: host memory, and the copies to and from it."""

import math
from collections import deque
from collections.abc import Collection
from concurrent.futures import Future
from functools import partial
from typing import Any

import msgspec
import torch
from numpy.typing import NDArray

from graftwork.api import PageStorage, SideWork, TierContext, TierMover
from graftwork_cache_hierarchical._archive import Archive
from graftwork_cache_hierarchical._copiers import Copier, DirectCopier, StagedCopier
from graftwork_cache_hierarchical._identity import Identity
from graftwork_cache_hierarchical._layout import Layout
from graftwork_cache_hierarchical._orders import Orders, Report

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class HostMover(TierMover):
    def __init__(
        self, context: TierContext, memory: NDArray[Any], storage: PageStorage | None
    ) -> None:
        self._platform = platform = context.platform
        page_first = context.options.hicache_mem_layout != "layer_first"
        sizes = [pool[0].nbytes for pool in context.pools]
        # As plain words, pages of every dtype move alike, and wide ones move fastest.
        word = _WORDS[math.gcd(8, *sizes)]
        pools = [pool.view(len(pool), -1).view(word) for pool in context.pools]
        widths = [pool.shape[1] for pool in pools]
        host = Layout(torch.from_numpy(memory).view(word), widths, page_first)
        self._copier: Copier = (
            StagedCopier(platform, pools, host, page_first)
            if context.options.hicache_io_backend == "kernel"
            else DirectCopier(pools, host, page_first)
        )
        self._archive = Archive(storage, Layout(memory, sizes, page_first)) if storage else None
        self._identity = Identity(
            platform, context.weights if storage else {}, context.settings, context.gather
        )
        self._copies: deque[tuple[int, int, SideWork]] = deque()
        """With each one's order and its number of pages."""
        self._futures: dict[int, Future[int]] = {}
        platform.synchronize()  # Side work doesn't wait for whatever used this memory before.

    def run(self, orders: Orders) -> Report:
        report: Report = {}
        for order_id, order in msgspec.convert(orders, Orders).items():
            if order.kind == "join":
                if self._copies:
                    self._copies[-1][2].join()
                report[order_id] = 0
            elif order.kind in ("save", "load"):
                copy = self._copier.save if order.kind == "save" else self._copier.load
                work = self._platform.launch_beside(partial(copy, order.pages, order.slots))
                self._copies.append((order_id, len(order.pages), work))
            else:
                assert self._archive
                self._futures[order_id] = self._archive.start(self._identity.value, order)
        while self._copies and self._copies[0][2].is_done():
            order_id, report[order_id], _ = self._copies.popleft()
        for order_id in [i for i, future in self._futures.items() if future.done()]:
            report[order_id] = self._futures.pop(order_id).result()
        return report

    def weights_changed(self, names: Collection[str]) -> None:
        if self._archive:
            self._identity.update(names)

    def close(self) -> None:
        if self._archive:
            self._archive.close()
        self._platform.synchronize()  # No copy may outlive the host's memory.
