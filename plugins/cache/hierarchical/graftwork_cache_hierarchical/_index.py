"""The scheduler's half: what is copied, and when."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

from graftwork.api import RequestError, TierIndex
from graftwork_cache_hierarchical._ledger import Ledger
from graftwork_cache_hierarchical._options import HierarchicalOptions, PrefetchSettings
from graftwork_cache_hierarchical._orders import Order, Orders, Report
from graftwork_cache_hierarchical._prefetch import Prefetcher
from graftwork_cache_hierarchical._slots import Slots


class HostIndex(TierIndex):
    def __init__(
        self,
        options: HierarchicalOptions,
        settings: PrefetchSettings,
        count: int,
        page_size: int,
        num_movers: int = 1,
    ) -> None:
        self._policy = options.hicache_write_policy
        self._has_storage = bool(options.hicache_storage_backend)
        self._slots = Slots(count)
        self._ledger = Ledger(self._slots, num_movers)
        waits = options.hicache_storage_prefetch_policy
        self._prefetcher = Prefetcher(self._slots, self._ledger, waits, settings, page_size)
        self._on_device: dict[int, bytes] = {}
        self._offers: list[tuple[Sequence[bytes], Mapping[bytes, int]]] = []
        """A chain of names, and the pages of it to save. They get slots after all loads have."""
        self._loads: list[Order] = []
        self._reused: set[int] = set()
        self._num_clears = 0
        self._num_stored = 0

    @property
    def is_busy(self) -> bool:
        return bool(self._offers or self._loads or self._reused or self._ledger)

    def committed(self, names: Sequence[bytes], pages: Mapping[bytes, int]) -> None:
        if self._policy == "write_through":
            self._offers.append((names, pages))
        elif self._policy == "write_through_selective":
            self._offers.append((names, {n: p for n, p in pages.items() if p in self._on_device}))
        self._on_device.update((page, name) for name, page in pages.items())

    def evicted(self, pages: Sequence[int]) -> None:
        self._reused.update(pages)
        leaving = {self._on_device.pop(page): page for page in pages if page in self._on_device}
        if self._policy == "write_back":
            self._offers.append((list(leaving), leaving))

    def extend(self, names: Sequence[bytes], pages: Sequence[int]) -> Mapping[str, int]:
        slots = self._slots.leading(names)
        fetched = self._slots.fetched.intersection(slots)
        if slots:
            self._slots.fetched -= fetched
            self._slots.touch(names[: len(slots)])
            self._slots.pin(slots)
            self._loads.append(Order("load", list(pages[: len(slots)]), slots))
        return {"host": len(slots) - len(fetched), "storage": len(fetched)}

    def prepare(self, request_id: str, names: Sequence[bytes]) -> bool:
        return not self._has_storage or self._prefetcher.prepare(request_id, names)

    def take_prepared(self) -> Collection[str]:
        return self._prefetcher.take_prepared()

    def forget(self, request_id: str) -> None:
        self._prefetcher.forget(request_id)

    def clear(self) -> None:
        self._num_clears += 1
        self._offers.clear()
        self._on_device.clear()
        self._ledger.withdraw("store")  # The mover would file them under the next weights.
        self._prefetcher.clear()
        self._slots.clear()

    def clear_storage(self) -> Callable[[], str | None]:
        if not self._has_storage:
            raise RequestError("There is no storage to clear. Set hicache_storage_backend.")
        outcome: list[int] = []
        self._ledger.give(Order("clear"), outcome.append)

        def poll() -> str | None:
            if outcome == [0]:
                raise RequestError("The storage could not be cleared. The server's log says why.")
            return "The storage was cleared." if outcome else None

        return poll

    def take_orders(self) -> Orders:
        """A page is saved before it is overwritten, and the step waits for no other save."""
        saves = [order for offer in self._offers if (order := self._place(*offer))]
        urgent = [order for order in saves if not self._reused.isdisjoint(order.pages)]
        for order in urgent:
            self._save(order)
        for order in self._loads:
            self._ledger.give(order)
        being_read = (page for order in self._ledger.of_kind("save") for page in order.pages)
        if self._loads or (self._reused and not self._reused.isdisjoint(being_read)):
            self._ledger.give(Order("join"))
        for order in saves:
            if order not in urgent:
                self._save(order)
        for order in (*saves, *self._loads):
            self._slots.unpin(order.slots)  # The ledger has pinned them by now.
        self._offers, self._loads, self._reused = [], [], set()
        return self._ledger.take()

    def absorb(self, report: Report) -> None:
        self._ledger.settle(report)

    def state(self) -> Mapping[str, int]:
        return {
            "num_host_pages": self._slots.count,
            "num_cached_host_pages": len(self._slots.by_name),
            "num_stored_pages": self._num_stored,
            "num_tier_transfers": len(self._ledger) + len(self._offers),
        }

    def _place(self, chain: Sequence[bytes], pages: Mapping[bytes, int]) -> Order | None:
        """Name slots for the pages that are new. Copies run in order, so a load may follow."""
        names = [name for name in pages if name not in self._slots.by_name]
        slots = self._slots.take(len(names), keep=set(chain)) if names else []
        self._slots.pin(slots)
        del names[len(slots) :]
        for name, slot in zip(names, slots, strict=True):
            self._slots.name(name, slot)
        self._slots.touch(chain)
        return Order("save", [pages[name] for name in names], slots, names) if slots else None

    def _save(self, order: Order) -> None:
        self._ledger.give(order, partial(self._saved, order, self._num_clears))

    def _saved(self, order: Order, num_clears: int, _: int) -> None:
        is_current = num_clears == self._num_clears
        if self._has_storage and is_current and not self._ledger.is_backed_up("store"):
            self._ledger.give(Order("store", slots=order.slots, names=order.names), self._stored)

    def _stored(self, count: int) -> None:
        self._num_stored += count
