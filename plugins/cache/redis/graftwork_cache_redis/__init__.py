"""Stores the hierarchical cache's pages in Redis."""

from collections.abc import Iterator

from graftwork.api import Provider, hookimpl


@hookimpl
def graftwork_page_storages() -> Iterator[Provider]:
    yield Provider(
        "redis",
        "graftwork_cache_redis._storage:RedisStorage",
        summary="One Redis string for each page",
    )
