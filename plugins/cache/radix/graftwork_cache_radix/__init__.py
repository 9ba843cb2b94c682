"""A radix-tree prefix cache with LRU and LFU eviction."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from graftwork.api import Provider, hookimpl, option


@dataclass(frozen=True)
class RadixOptions:
    """The radix cache."""

    radix_eviction_policy: Literal["lru", "lfu"] = option(
        "lru", "Forget the least recently or the least frequently used prefix first."
    )


@hookimpl
def graftwork_prefix_caches() -> Iterator[Provider]:
    yield Provider(
        "radix",
        "graftwork_cache_radix._cache:RadixCache",
        summary="Shares prefixes through a radix tree, with LRU or LFU eviction",
        options=RadixOptions,
    )
