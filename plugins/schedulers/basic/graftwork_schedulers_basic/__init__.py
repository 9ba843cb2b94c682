"""Scheduling policies that ignore the cache: fcfs, lof and random."""

from collections.abc import Iterator

from graftwork.api import Capability, Provider, hookimpl


@hookimpl
def graftwork_policies() -> Iterator[Provider]:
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
