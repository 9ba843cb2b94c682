"""The order in which leaves are given up."""

import heapq
from collections.abc import Callable, Mapping

from graftwork_cache_radix._tree import Node

Worth = Callable[[Node], tuple[int, ...]]
"""The leaf of least worth goes first. Using a node must never lower its worth."""

RULES: Mapping[str, Worth] = {
    "lru": lambda node: (node.last_used,),
    "lfu": lambda node: (node.hits, node.last_used),
}


class LeafQueue:
    """Every leaf, once. An entry is corrected when it reaches the top, so a hit costs nothing."""

    def __init__(self, worth: Worth, in_use: Callable[[int], bool]) -> None:
        self._worth = worth
        self._in_use = in_use
        self._heap: list[tuple[tuple[int, ...], int, Node]] = []
        # Running requests hold old leaves, which would otherwise clog the top of the heap.
        self._busy: list[Node] = []
        self._members: set[Node] = set()

    def add(self, leaf: Node) -> None:
        if leaf not in self._members:
            self._members.add(leaf)
            self._push(leaf)

    def recheck_busy(self) -> None:
        """Take back the leaves that were in use and no longer are."""
        busy, self._busy = self._busy, []
        for leaf in busy:
            if self._in_use(leaf.pages[-1]):
                self._busy.append(leaf)
            else:
                self._push(leaf)

    def pop(self) -> Node | None:
        """Remove the leaf of least worth among those whose last page is not in use."""
        while self._heap:
            worth, _, node = heapq.heappop(self._heap)
            if node.children:
                self._members.remove(node)
            elif worth != self._worth(node):
                self._push(node)
            elif self._in_use(node.pages[-1]):
                self._busy.append(node)
            else:
                self._members.remove(node)
                return node
        return None

    def _push(self, leaf: Node) -> None:
        heapq.heappush(self._heap, (self._worth(leaf), id(leaf), leaf))
