"""Which node this is, and so which ranks and devices it has."""

from collections.abc import Iterator
from pathlib import Path

from graftwork.api import ConfigurationError, Launcher, LauncherContext, LauncherProvider, Node
from graftwork.registry.settings import DisaggregationOptions, ReplicaOptions, RolloutOptions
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
    if (size := len(layout.device_indices)) % count:
        sizes = "tp_size * pp_size" + " * dp_size" * (size > layout.tp_size * layout.pp_size)
        yield (
            f"{sizes} is {size}, which {count} nodes can't share evenly. "
            f"It counts the ranks on all of them, so make it a multiple of {count}."
        )
    elif setup.get(DisaggregationOptions).role == "prefill" and (
        nodes_of(setup, layout.num_replicas - 1).start
    ):
        yield (
            "Decode servers look for all the replicas of a prefill server at one host, so those "
            f"can't lie on {count} nodes. Start a prefill server for each, behind a router, or "
            "span them with one replica's tp_size or pp_size."
        )


def local_devices(setup: Setup, dp_rank: int, rank: int) -> tuple[int, tuple[int, ...]]:
    """A rank's device, and those of all the ranks on its machine. Each machine counts afresh."""
    layout, node = setup.get(ReplicaOptions), locate(setup)
    here = node.share(len(layout.device_indices))
    local = layout.device_indices[: len(here) * node.local_count]
    place = here.index(dp_rank * layout.num_ranks + rank)
    return local[node.local_rank * len(here) + place], local


def nodes_of(setup: Setup, dp_rank: int) -> range:
    """Those that have ranks of a replica. The first has its leader."""
    layout = setup.get(ReplicaOptions)
    each, first = len(layout.device_indices) // locate(setup).count, dp_rank * layout.num_ranks
    return range(first // each, (first + layout.num_ranks - 1) // each + 1)


def local_ranks(setup: Setup, dp_rank: int) -> list[int]:
    """Those of a replica that run on this node."""
    layout = setup.get(ReplicaOptions)
    here, first = locate(setup).share(len(layout.device_indices)), dp_rank * layout.num_ranks
    return [rank for rank in range(layout.num_ranks) if first + rank in here]


def build_launcher(
    setup: Setup, directory: Path, dp_rank: int | None = None, rank: int | None = None
) -> Launcher:
    """The directory is that of the replica, or without one, of the node."""
    layout = setup.get(ReplicaOptions)
    context = LauncherContext(
        rank=None if rank is None else (dp_rank or 0) * layout.num_ranks + rank,
        size=len(layout.device_indices),
        directory=directory if dp_rank is None or layout.num_replicas == 1 else directory.parent,
        node=locate(setup),
        timeout=setup.get(RolloutOptions).dist_timeout,
    )
    launcher: Launcher = setup.build(setup.choose("launcher"), context)
    return launcher
