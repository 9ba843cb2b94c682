"""A prefix cache that keeps nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from graftwork.api import CacheKey, PrefixCache, PrefixMatch, Provider, hookimpl, option


@dataclass(frozen=True)
class NoCacheOptions:
    """No prefix cache."""

    disable_radix_cache: bool = option(False, "Reuse no prefixes: compute every prompt in full.")


class NoCache(PrefixCache):
    def match(self, key: CacheKey) -> PrefixMatch:
        return PrefixMatch(())

    def insert(self, key: CacheKey, pages: Sequence[int]) -> Sequence[int]:
        return ()

    def evict(self, count: int) -> Sequence[int]:
        return ()

    def clear(self) -> None:
        pass


@hookimpl
def graftwork_prefix_caches() -> Iterator[Provider]:
    yield Provider(
        "none",
        NoCache,
        summary="Keeps nothing",
        options=NoCacheOptions,
        selected_by="disable_radix_cache",
    )
