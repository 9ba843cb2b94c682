"""Keeps KV in host memory once the device has evicted it, and in storage beyond that."""

from collections.abc import Iterator

from graftwork.api import Provider, hookimpl
from graftwork_cache_hierarchical._options import HierarchicalOptions


@hookimpl
def graftwork_cache_tiers() -> Iterator[Provider]:
    yield Provider(
        "hierarchical",
        "graftwork_cache_hierarchical._tier:HierarchicalTier",
        summary="Keeps KV in host memory, and in storage if one is named",
        options=HierarchicalOptions,
        selected_by="enable_hierarchical_cache",
    )


@hookimpl
def graftwork_page_storages() -> Iterator[Provider]:
    yield Provider(
        "file",
        "graftwork_cache_hierarchical._files:FileStorage",
        summary="One file for each page, in a directory of limited size",
    )
