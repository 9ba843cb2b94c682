"""Sizes the host pool, and builds the two halves."""

import logging
import sys
from typing import Any

from numpy.typing import NDArray

from graftwork.api import CacheTier, ConfigurationError, StorageContext, TierContext
from graftwork_cache_hierarchical._index import HostIndex
from graftwork_cache_hierarchical._mover import HostMover
from graftwork_cache_hierarchical._options import HierarchicalOptions, split_extra_config

logger = logging.getLogger("graftwork")

_GB = 10**9


class HierarchicalTier(CacheTier):
    def __init__(self, context: TierContext) -> None:
        super().__init__(context)
        options: HierarchicalOptions = context.options
        prefetch, settings = split_extra_config(options)
        page_bytes = sum(pool[0].nbytes for pool in context.pools)
        option, wanted = _count_slots(context, page_bytes)
        count = min(map(int, context.gather(str(wanted))))
        tokens, size = count * context.page_size, count * page_bytes / _GB
        memory = _allocate(context, count * page_bytes, option)
        logger.info("The host tier holds %d tokens in %.2f GB.", tokens, size)
        name = options.hicache_storage_backend
        storage = context.build_storage(name, StorageContext(settings=settings)) if name else None
        self.index = HostIndex(options, prefetch, count, context.page_size, context.num_ranks)
        self.mover = HostMover(context, memory, storage)


def _count_slots(context: TierContext, page_bytes: int) -> tuple[str, int]:
    """The option that decides, and what it comes to."""
    options: HierarchicalOptions = context.options
    if options.hicache_size:
        option, count = "hicache_size", options.hicache_size * _GB / page_bytes
    else:
        option, count = "hicache_ratio", options.hicache_ratio * (len(context.pools[0]) - 1)
    if count < 1:
        raise ConfigurationError(f"{option} leaves no room for one page of KV. Raise it.")
    return option, int(min(count, sys.maxsize))


def _allocate(context: TierContext, size: int, option: str) -> NDArray[Any]:
    try:
        return context.platform.allocate_pinned(size)
    except ConfigurationError as error:
        raise ConfigurationError(
            f"{option} asks for {size / _GB:.1f} GB of host memory, and {error}. "
            "Set hicache_size to less."
        ) from error
