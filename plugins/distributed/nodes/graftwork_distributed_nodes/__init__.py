"""Runs the ranks of a model on several nodes, which are started by hand or by torchrun."""

from collections.abc import Iterator

from graftwork.api import LauncherProvider, Provider, hookimpl
from graftwork_distributed_nodes.options import NodeOptions, from_flags, from_torchrun


@hookimpl
def graftwork_launchers() -> Iterator[Provider]:
    yield LauncherProvider(
        "tcp",
        "graftwork_distributed_nodes.launchers:tcp",
        summary="Ranks on nnodes machines, which meet at dist_init_addr",
        options=NodeOptions,
        selected_by="dist_init_addr",
        locate=from_flags,
    )
    yield LauncherProvider(
        "torchrun",
        "graftwork_distributed_nodes.launchers:torchrun",
        summary="Ranks in the processes that torchrun starts",
        options=NodeOptions,
        locate=from_torchrun,
    )
