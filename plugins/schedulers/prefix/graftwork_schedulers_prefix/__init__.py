"""Scheduling policies and a balancer that favour cached prefixes."""

from collections.abc import Iterator

from graftwork.api import Provider, hookimpl


@hookimpl
def graftwork_scheduling_policies() -> Iterator[Provider]:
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


@hookimpl
def graftwork_balancers() -> Iterator[Provider]:
    yield Provider(
        "prefix_aware",
        "graftwork_schedulers_prefix._balancer:PrefixAware",
        summary="The replica that has seen the longest prefix, unless it is busier than the rest",
    )
