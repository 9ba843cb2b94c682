"""The orders that have been given and not yet reported on."""

from collections.abc import Callable
from itertools import count

from graftwork_cache_hierarchical._orders import Kind, Order, Orders, Report
from graftwork_cache_hierarchical._slots import Slots


class Ledger:
    """An order pins its slots until every mover has reported, so none is reused under a copy."""

    def __init__(self, slots: Slots, num_movers: int) -> None:
        self._num_movers = num_movers
        self._answers: dict[int, list[int]] = {}
        self._slots = slots
        self._ids = count()
        self._unsent: Orders = {}
        self._open: dict[int, tuple[Order, Callable[[int], None] | None]] = {}

    def __len__(self) -> int:
        return len(self._open)

    def give(self, order: Order, then: Callable[[int], None] | None = None) -> None:
        self._slots.pin(order.slots)
        self._unsent[order_id := next(self._ids)] = order
        self._open[order_id] = order, then

    def of_kind(self, kind: Kind) -> list[Order]:
        return [order for order, _ in self._open.values() if order.kind == kind]

    def is_backed_up(self, kind: Kind) -> bool:
        """Slow storage must not come to pin all of host memory."""
        pinned = sum(len(order.slots) for order in self.of_kind(kind))
        return pinned > self._slots.count // 3

    def withdraw(self, kind: Kind) -> None:
        """Those that the mover has not been sent."""
        for order_id in [i for i, order in self._unsent.items() if order.kind == kind]:
            del self._unsent[order_id]
            self._close(order_id, 0)

    def take(self) -> Orders:
        orders, self._unsent = self._unsent, {}
        return orders

    def settle(self, report: Report) -> None:
        """A page counts only if every rank's part of it has succeeded."""
        for order_id, done in report.items():
            answers = self._answers.setdefault(order_id, [])
            answers.append(done)
            if len(answers) == self._num_movers:
                self._close(order_id, min(self._answers.pop(order_id)))

    def _close(self, order_id: int, done: int) -> None:
        order, then = self._open.pop(order_id)
        if then:
            then(done)
        self._slots.unpin(order.slots)
