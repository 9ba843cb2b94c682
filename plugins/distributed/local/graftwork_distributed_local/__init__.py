"""Starts the ranks of a model on one machine."""

from collections.abc import Iterator

from graftwork.api import Provider, hookimpl


@hookimpl
def graftwork_launchers() -> Iterator[Provider]:
    yield Provider(
        "local",
        "graftwork_distributed_local.launcher:LocalLauncher",
        summary="Ranks as child processes on this machine",
    )
