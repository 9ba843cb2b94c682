"""The contract for the prefix index.

Core owns the pages and counts their users. A cache only remembers which page holds which tokens,
and chooses what to forget. A page stays allocated from the `insert` that adopts it until the
`evict` or `clear` that gives it up.

A cache sees one page for each run of tokens. Where some layers keep their KV in another pool, core
ties those pages to the indexed ones, and shortens a match to what every pool can serve.
"""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from graftwork.api.providers import Context


@dataclass(frozen=True)
class CacheKey:
    """All that decides the contents of a run of pages."""

    token_ids: "array[int]"
    """Whole pages of int32 ids from position 0. The cache may keep it.

    A negative id starts an image, and stands for its content hash in this engine alone.
    """
    namespace: str = ""
    """Keys in different namespaces share nothing."""


@dataclass(frozen=True)
class PrefixMatch:
    pages: Sequence[int]
    """The pages of the longest indexed prefix, valid until the next `evict` or `clear`."""


@dataclass(frozen=True, kw_only=True)
class CacheContext(Context):
    page_size: int
    in_use: Callable[[int], bool]
    """Whether a request holds this page. If one does, it holds the pages indexed before it too."""


class PrefixCache(ABC):
    def __init__(self, context: CacheContext) -> None:
        self.context = context

    @abstractmethod
    def match(self, key: CacheKey) -> PrefixMatch:
        """Look `key` up. This changes neither the index nor the order of eviction."""

    def record_hit(self, key: CacheKey) -> None:  # noqa: B027
        """A request has begun to use the pages of `key`, all of which are indexed."""

    @abstractmethod
    def insert(self, key: CacheKey, pages: Sequence[int]) -> Sequence[int]:
        """Offer the pages that hold `key`, and return those that are newly adopted.

        Where tokens are indexed already, the index keeps the pages that it has.
        """

    @abstractmethod
    def evict(self, count: int) -> Sequence[int]:
        """Forget at least `count` pages that are not in use, or all such, and return them.

        No page is forgotten while a later page of the same key stays indexed.
        """

    @abstractmethod
    def clear(self) -> None:
        """Forget every page, in use or not."""
