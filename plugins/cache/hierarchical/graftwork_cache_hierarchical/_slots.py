"""Which page is in which slot of host memory."""

from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Sequence
from itertools import islice, takewhile


class Slots:
    """A slot is free, or has a name, or is pinned by an order, or both of the last two."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.by_name: OrderedDict[bytes, int] = OrderedDict()
        """The least recently used first."""
        self.fetched: set[int] = set()
        """Filled from storage, and not loaded since."""
        self._named: set[int] = set()
        self._pins = Counter[int]()
        self._free = list(reversed(range(count)))

    def leading(self, names: Iterable[bytes]) -> list[int]:
        """The slots of `names`, up to the first that is missing."""
        return [self.by_name[name] for name in takewhile(self.by_name.__contains__, names)]

    def touch(self, names: Sequence[bytes]) -> None:
        """The last is left the oldest, as a page is of no use without those before it."""
        for name in reversed(names):
            if name in self.by_name:
                self.by_name.move_to_end(name)

    def take(self, count: int, keep: Collection[bytes] = ()) -> list[int]:
        """Up to `count` slots, to be pinned at once. They ascend, for the sake of long copies."""
        unused = (n for n, slot in self.by_name.items() if slot not in self._pins and n not in keep)
        self._drop(list(islice(unused, max(count - len(self._free), 0))))
        return sorted(self._free.pop() for _ in range(min(count, len(self._free))))

    def name(self, name: bytes, slot: int) -> None:
        self.by_name[name] = slot
        self._named.add(slot)

    def pin(self, slots: Iterable[int]) -> None:
        self._pins.update(slots)

    def unpin(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._pins[slot] -= 1
            if not self._pins[slot]:
                del self._pins[slot]
                if slot not in self._named:
                    self._free.append(slot)

    def clear(self) -> None:
        self._drop(list(self.by_name))

    def _drop(self, names: Iterable[bytes]) -> None:
        for name in names:
            self._named.remove(slot := self.by_name.pop(name))
            self.fetched.discard(slot)
            if slot not in self._pins:
                self._free.append(slot)
