"""Which node this is, and so which ranks and devices it has."""

from collections.abc import Iterator
from pathlib import Path

from graftwork.api import ConfigurationError, Launcher, LauncherContext, LauncherProvider, Node
from graftwork.registry.settings import ReplicaOptions, RolloutOptions
from graftwork.registry.setup import Setup


def locate(setup: Setup) -> Node:
    entry = setup.named("launcher")
    if not entry or not isinstance(provider := entry.provider, LauncherProvider):
        return Node()
    return provider.locate(provider.options and setup.get(provider.options))


def node_conflicts(setup: Setup) -> Iterator[str]:
    try:
        count = locate(setup).count
    except ConfigurationError as error:
        yield str(error)
        return
    layout = setup.get(ReplicaOptions)
    if count > 1 and layout.num_partners > 1:
        yield f"The replicas of DP attention can't lie on {count} nodes. Use ep_size without it."
    elif count > 1 and len(layout.device_indices) > layout.num_ranks:
        yield (
            f"The replicas of dp_size={layout.dp_size} can't lie on {count} nodes. Start a server "
            "for each node, or for each group of nodes that holds a replica, behind a router."
        )
    elif layout.num_ranks % count:
        yield (
            f"tp_size * pp_size is {layout.num_ranks}, which {count} nodes can't share evenly. "
            f"It counts the ranks on all of them, so make it a multiple of {count}."
        )


def local_devices(setup: Setup, dp_rank: int, rank: int) -> tuple[int, tuple[int, ...]]:
    """A rank's device, and those of all the ranks on its machine. Each machine counts afresh."""
    layout, node = setup.get(ReplicaOptions), locate(setup)
    here = node.share(len(layout.device_indices))
    local = layout.device_indices[: len(here) * node.local_count]
    place = here.index(dp_rank * layout.num_ranks + rank)
    return local[node.local_rank * len(here) + place], local


def build_launcher(setup: Setup, directory: Path, rank: int | None) -> Launcher:
    context = LauncherContext(
        rank=rank,
        size=setup.get(ReplicaOptions).num_ranks,
        directory=directory,
        node=locate(setup),
        timeout=setup.get(RolloutOptions).dist_timeout,
    )
    launcher: Launcher = setup.build(setup.choose("launcher"), context)
    return launcher
