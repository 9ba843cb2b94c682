"""A radix tree from runs of tokens to pages. Tokens are bytes, so that C compares them."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from graftwork.api import CacheKey

TOKEN_BYTES = 4

Label = tuple[str, bytes]
"""A namespace, and the tokens of a node's first page."""


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """A run of pages that have always been used together."""

    parent: "Node | None"
    namespace: str
    tokens: bytes
    pages: list[int]
    last_used: int = 0
    hits: int = 0
    children: dict[Label, "Node"] = field(default_factory=dict)


class Tree:
    def __init__(self, page_size: int) -> None:
        self._page_bytes = page_size * TOKEN_BYTES
        self.root = Node(None, "", b"", [])

    def walk(self, key: CacheKey) -> Iterator[tuple[Node, int]]:
        """The nodes along `key`, each with how many of its pages match: all, but for the last."""
        tokens = key.token_ids.tobytes()
        node, start = self.root, 0
        while child := node.children.get(self._label(key.namespace, tokens, start)):
            if not tokens.startswith(child.tokens, start):
                yield child, self._num_matching(child, tokens, start)
                return
            yield child, len(child.pages)
            node, start = child, start + len(child.tokens)

    def carve(self, key: CacheKey) -> list[Node]:
        """The nodes that hold exactly the indexed part of `key`, the last one split if need be."""
        return [
            node if count == len(node.pages) else self._split(node, count)
            for node, count in self.walk(key)
        ]

    def grow(self, path: Sequence[Node], key: CacheKey, pages: Sequence[int]) -> Node | None:
        """Add a leaf below `path` for the rest of `key`, if there is any."""
        depth = sum(len(node.pages) for node in path)
        if depth == len(pages):
            return None
        tokens = key.token_ids.tobytes()[depth * self._page_bytes :]
        leaf = Node(path[-1] if path else self.root, key.namespace, tokens, list(pages[depth:]))
        self._attach(leaf)
        return leaf

    def trim(self, leaf: Node, keep: int) -> list[int]:
        """Cut `leaf` down to `keep` pages and return the others. With none kept, it is removed."""
        if not keep and leaf.parent:
            del leaf.parent.children[self._label(leaf.namespace, leaf.tokens)]
        cut = leaf.pages[keep:]
        del leaf.pages[keep:]
        leaf.tokens = leaf.tokens[: keep * self._page_bytes]
        return cut

    def _split(self, node: Node, count: int) -> Node:
        """Move the first `count` pages to a new parent. A leaf stays the same object."""
        cut = count * self._page_bytes
        tokens, pages = node.tokens[:cut], node.pages[:count]
        head = Node(node.parent, node.namespace, tokens, pages, node.last_used, node.hits)
        node.parent, node.tokens, node.pages = head, node.tokens[cut:], node.pages[count:]
        self._attach(head)
        self._attach(node)
        return head

    def _attach(self, node: Node) -> None:
        assert node.parent
        node.parent.children[self._label(node.namespace, node.tokens)] = node

    def _label(self, namespace: str, tokens: bytes, start: int = 0) -> Label:
        return namespace, tokens[start : start + self._page_bytes]

    def _num_matching(self, node: Node, tokens: bytes, start: int) -> int:
        edge = memoryview(node.tokens)

        def differs_by(page: int) -> bool:
            return not tokens.startswith(edge[: (page + 1) * self._page_bytes], start)

        return bisect_left(range(len(node.pages)), True, key=differs_by)
