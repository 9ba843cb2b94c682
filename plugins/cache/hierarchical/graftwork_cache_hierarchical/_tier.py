"""Sizes the host pool, and builds the two halves."""

import logging

from graftwork.api import CacheTier, ConfigurationError, StorageContext, TierContext
from graftwork.internal.limits import memory
from graftwork_cache_hierarchical._index import HostIndex
from graftwork_cache_hierarchical._mover import HostMover
from graftwork_cache_hierarchical._options import HierarchicalOptions, split_extra_config

logger = logging.getLogger("graftwork")

_GB = 10**9
_MOST_OF_AVAILABLE = 0.9


class HierarchicalTier(CacheTier):
    def __init__(self, context: TierContext) -> None:
        super().__init__(context)
        options: HierarchicalOptions = context.options
        prefetch, settings = split_extra_config(options)
        page_bytes = sum(pool[0].nbytes for pool in context.pools)
        count = min(map(int, context.gather(str(_count_slots(context, page_bytes)))))
        tokens, size = count * context.page_size, count * page_bytes / _GB
        logger.info("The host tier holds %d tokens in %.2f GB.", tokens, size)
        name = options.hicache_storage_backend
        storage = context.build_storage(name, StorageContext(settings=settings)) if name else None
        self.index = HostIndex(options, prefetch, count, context.page_size, context.num_ranks)
        self.mover = HostMover(context, count, storage)


def _count_slots(context: TierContext, page_bytes: int) -> int:
    options: HierarchicalOptions = context.options
    if options.hicache_size:
        option, count = "hicache_size", options.hicache_size * _GB / page_bytes
    else:
        option, count = "hicache_ratio", options.hicache_ratio * (len(context.pools[0]) - 1)
    if count < 1:
        raise ConfigurationError(f"{option} leaves no room for one page of KV. Raise it.")
    size, available = count * page_bytes / _GB, memory().available / _GB
    if size > available * _MOST_OF_AVAILABLE:
        raise ConfigurationError(
            f"{option} asks for {size:.1f} GB of host memory, and {available:.1f} GB is available. "
            "Set hicache_size to less."
        )
    return int(count)
