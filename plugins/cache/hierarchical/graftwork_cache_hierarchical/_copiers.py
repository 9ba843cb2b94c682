"""The I/O backends: two ways to launch copies between device pages and host slots."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
from torch import Tensor

from graftwork.api import Platform
from graftwork_cache_hierarchical._layout import Layout

_STAGING_BYTES = 128 << 20


class Copier(Protocol):
    def save(self, pages: list[int], slots: list[int]) -> None: ...

    def load(self, pages: list[int], slots: list[int]) -> None: ...


def _runs(*numbers: Sequence[int]) -> list[tuple[int, int]]:
    """The start and length of each stretch over which every sequence counts up by one."""
    breaks = np.flatnonzero((np.diff(np.array(numbers)) != 1).any(axis=0)) + 1
    starts = [0, *breaks.tolist()]
    return [(a, b - a) for a, b in zip(starts, [*starts[1:], len(numbers[0])], strict=True)]


class StagedCopier:
    """Gathers pages in a device buffer of the host's layout, as small copies crawl on the bus."""

    def __init__(
        self, platform: Platform, pools: Sequence[Tensor], host: Layout, page_first: bool
    ) -> None:
        self._platform = platform
        self._pools = pools
        self._host = host
        widths = [pool.shape[1] for pool in pools]
        fitting = _STAGING_BYTES // sum(pool[0].nbytes for pool in pools)
        self._size = max(1, min(fitting, len(pools[0])))
        self._staging = Layout(pools[0].new_empty(self._size * sum(widths)), widths, page_first)

    def save(self, pages: list[int], slots: list[int]) -> None:
        for index, batch in self._batches(pages, slots):
            for pool, part in zip(self._pools, self._staging.parts, strict=True):
                part[: len(batch)].copy_(pool.index_select(0, index))
            for staged, kept in self._stretches(batch):
                kept.copy_(staged, non_blocking=True)

    def load(self, pages: list[int], slots: list[int]) -> None:
        for index, batch in self._batches(pages, slots):
            for staged, kept in self._stretches(batch):
                staged.copy_(kept, non_blocking=True)
            for pool, part in zip(self._pools, self._staging.parts, strict=True):
                pool.index_copy_(0, index, part[: len(batch)])

    def _batches(self, pages: list[int], slots: list[int]) -> Iterator[tuple[Tensor, list[int]]]:
        index = self._platform.upload(np.array(pages, np.int64)[np.argsort(slots)])
        slots = sorted(slots)
        for start in range(0, len(slots), self._size):
            yield index[start : start + self._size], slots[start : start + self._size]

    def _stretches(self, slots: list[int]) -> Iterator[tuple[Tensor, Tensor]]:
        for start, length in _runs(slots):
            for staged, kept in zip(self._staging.blocks, self._host.blocks, strict=True):
                yield staged[start : start + length], kept[slots[start] : slots[start] + length]


class DirectCopier:
    """Needs no device memory and no kernel, but makes a copy for each pool and stretch."""

    def __init__(self, pools: Sequence[Tensor], host: Layout, page_first: bool) -> None:
        self._pools = pools
        self._host = host
        self._page_first = page_first

    def save(self, pages: list[int], slots: list[int]) -> None:
        for on_device, kept in self._stretches(pages, slots):
            kept.copy_(on_device, non_blocking=True)

    def load(self, pages: list[int], slots: list[int]) -> None:
        for on_device, kept in self._stretches(pages, slots):
            on_device.copy_(kept, non_blocking=True)

    def _stretches(self, pages: list[int], slots: list[int]) -> Iterator[tuple[Tensor, Tensor]]:
        # A copy with gaps on the host would go through memory that isn't pinned, and wait.
        runs = [(i, 1) for i in range(len(pages))] if self._page_first else _runs(pages, slots)
        for start, length in runs:
            page, slot = pages[start], slots[start]
            for pool, part in zip(self._pools, self._host.parts, strict=True):
                yield pool[page : page + length], part[slot : slot + length]
