"""Scheduling policies and balancers that ignore the cache."""

from collections.abc import Iterator

from graftwork.api import Capability, Provider, hookimpl


@hookimpl
def graftwork_scheduling_policies() -> Iterator[Provider]:
    yield Provider(
        "fcfs",
        "graftwork_schedulers_basic._policies:FirstComeFirstServed",
        summary="In order of arrival",
        capabilities={Capability.PRIORITIES},
    )
    yield Provider(
        "lof",
        "graftwork_schedulers_basic._policies:LongestOutputFirst",
        summary="Largest max_new_tokens first",
        capabilities={Capability.PRIORITIES},
    )
    yield Provider(
        "random",
        "graftwork_schedulers_basic._policies:Shuffled",
        summary="In random order",
    )


@hookimpl
def graftwork_balancers() -> Iterator[Provider]:
    yield Provider(
        "round_robin",
        "graftwork_schedulers_basic._balancers:RoundRobin",
        summary="Each replica in turn",
    )
    yield Provider(
        "total_requests",
        "graftwork_schedulers_basic._balancers:FewestRequests",
        summary="The replica with the fewest live requests",
        aliases=("shortest_queue",),
    )
    yield Provider(
        "total_tokens",
        "graftwork_schedulers_basic._balancers:FewestTokens",
        summary="The replica whose live requests have the fewest tokens",
        aliases=("minimum_tokens",),
    )
    yield Provider(
        "follow_bootstrap_room",
        "graftwork_schedulers_basic._balancers:FollowRoom",
        summary="bootstrap_room modulo dp_size, or else each in turn",
        capabilities={Capability.BOOTSTRAP_ROOMS},
    )
