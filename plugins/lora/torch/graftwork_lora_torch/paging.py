"""Which adapter has which slot.

A request holds its adapter's slot from when it is let through until it ends. Adapters without a
slot stand in one line. For each of them an occupied slot drains: it lets no more requests through,
so it comes free in a bounded time, and its adapter then joins the back of the line.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from graftwork.api import QueueView, RequestError, SlotChange
from graftwork_lora_torch.reading import Contents
from graftwork_lora_torch.slots import PIECE_BYTES, Slots

_PATIENCE = 4
"""How often a draining slot's requests are passed over before they lose it."""


@dataclass(eq=False)
class Adapter:
    name: str
    path: str
    """As the user gave it."""
    folder: Path
    pinned: bool
    digest: str
    contents: Contents | None
    """None while the host doesn't keep them."""
    num_users: int = 0
    asking: dict[str, None] = field(default_factory=dict)
    """The ids of the requests that wait for its slot, in order."""
    holding: set[str] = field(default_factory=set)
    slot: int | None = None
    num_sent: int = 0
    """Bytes."""
    rereading: Future[Contents] | None = None
    last_used: int = 0

    @property
    def is_on_device(self) -> bool:
        return self.contents is not None and self.num_sent == len(self.contents.data)


class Pager:
    """`reread` starts to fetch the contents of an adapter that the host has let go."""

    def __init__(
        self, slots: Slots, by_use: bool, reread: Callable[[Adapter], Future[Contents]]
    ) -> None:
        self._slots = slots
        self._by_use = by_use
        self._reread = reread
        self._free = list(reversed(range(slots.count)))
        self._seated: dict[Adapter, None] = {}
        """In the order in which they came."""
        self._line: dict[Adapter, None] = {}
        self._draining: dict[Adapter, int] = {}
        """With the number of times that its requests were passed over."""
        self._clock = count(1)

    def ask(self, adapter: Adapter, request_id: str) -> None:
        adapter.asking[request_id] = None
        if adapter.slot is None:
            self._line[adapter] = None

    def release(self, adapter: Adapter, request_id: str) -> None:
        adapter.asking.pop(request_id, None)
        adapter.holding.discard(request_id)
        if not adapter.asking:
            self._line.pop(adapter, None)
        self.touch(adapter)

    def touch(self, adapter: Adapter) -> None:
        adapter.last_used = next(self._clock)

    def advance(self, queue: QueueView) -> list[SlotChange]:
        changes = list(self._take_back(queue))
        while self._line and self._make_room():
            self._seat(next(iter(self._line)))
        changes += self._fill(PIECE_BYTES if queue.is_busy else 16 * PIECE_BYTES)
        for adapter in self._seated:
            if adapter.asking and adapter.is_on_device and adapter not in self._draining:
                changes += (SlotChange(id_, adapter.slot) for id_ in adapter.asking)
                adapter.holding.update(adapter.asking)
                adapter.asking.clear()
        self._choose_draining()
        return changes

    def evict(self, adapter: Adapter) -> None:
        if adapter.slot is None:
            return
        self._free.append(adapter.slot)
        del self._seated[adapter]
        self._draining.pop(adapter, None)
        adapter.slot, adapter.num_sent, adapter.rereading = None, 0, None
        if adapter.asking:
            self._line[adapter] = None

    def restore(self) -> None:
        self._slots.weights.zero_()
        for adapter in self._seated:
            if adapter.contents and adapter.slot is not None:
                self._slots.write(adapter.slot, adapter.contents, 0, adapter.num_sent)

    def _take_back(self, queue: QueueView) -> Iterator[SlotChange]:
        """Or a policy that starves one request would starve all that wait for its slot."""
        for adapter in self._draining:
            if adapter.holding and all(map(queue.is_passed_over, adapter.holding)):
                self._draining[adapter] += 1
                if self._draining[adapter] >= _PATIENCE:
                    yield from (SlotChange(id_, None) for id_ in adapter.holding)
                    adapter.asking |= dict.fromkeys(adapter.holding)
                    adapter.holding.clear()

    def _make_room(self) -> bool:
        if self._free:
            return True
        unheld = [a for a in self._seated if not (a.pinned or a.holding)]
        idle = [a for a in unheld if not a.asking] or [a for a in unheld if a in self._draining]
        if idle:
            self.evict(min(idle, key=lambda a: a.last_used) if self._by_use else idle[0])
        return bool(idle)

    def _seat(self, adapter: Adapter) -> None:
        del self._line[adapter]
        self._seated[adapter] = None
        adapter.slot = self._free.pop()
        if adapter.contents is None:
            adapter.rereading = self._reread(adapter)

    def _fill(self, budget: int) -> Iterator[SlotChange]:
        """Send so many bytes of the adapters that are asked for, and refuse those that are lost."""
        for adapter in [a for a in self._seated if a.asking and not a.is_on_device]:
            if adapter.rereading and adapter.rereading.done():
                try:
                    adapter.contents, adapter.rereading = adapter.rereading.result(), None
                except RequestError as error:
                    yield from (SlotChange(id_, None, str(error)) for id_ in adapter.asking)
                    adapter.asking.clear()
                    self.evict(adapter)
            if adapter.contents and adapter.slot is not None and budget:
                start = adapter.num_sent
                adapter.num_sent = min(start + budget, len(adapter.contents.data))
                self._slots.write(adapter.slot, adapter.contents, start, adapter.num_sent)
                budget -= adapter.num_sent - start

    def _choose_draining(self) -> None:
        """One for each adapter in line. Once chosen it stays so, or it might never come free."""
        while len(self._draining) > len(self._line):
            self._draining.popitem()
        if lacking := len(self._line) - len(self._draining):
            busy = [a for a in self._seated if a.holding and not (a.pinned or a in self._draining)]
            busy.sort(key=lambda adapter: len(adapter.holding))
            self._draining |= dict.fromkeys(busy[:lacking], 0)
