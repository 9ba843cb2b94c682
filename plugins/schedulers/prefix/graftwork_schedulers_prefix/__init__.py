"""Scheduling policies that favour cached prefixes: lpm and dfs-weight."""

from collections.abc import Iterator

from graftwork.api import Provider, hookimpl


@hookimpl
def graftwork_policies() -> Iterator[Provider]:
    yield Provider(
        "lpm",
        "graftwork_schedulers_prefix._policies:LongestPrefixFirst",
        summary="Longest cached prefix first",
    )
    yield Provider(
        "dfs-weight",
        "graftwork_schedulers_prefix._policies:HeaviestSubtreeFirst",
        summary="Depth first through the cache, the branch with most waiting requests first",
    )
