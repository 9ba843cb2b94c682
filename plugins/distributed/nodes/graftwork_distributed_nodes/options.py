"""Where a node learns its place: from flags, or from the variables that torchrun sets."""

import os
from dataclasses import dataclass

from graftwork.api import ConfigurationError, Node, option
from graftwork_distributed_nodes.addresses import check_address, split_address


@dataclass(frozen=True)
class NodeOptions:
    """Several nodes."""

    nnodes: int = option(1, "How many nodes share the ranks.", minimum=1, maximum=256)
    node_rank: int = option(0, "Which of them this is. Node 0 serves.", minimum=0)
    dist_init_addr: str | None = option(
        None,
        "HOST:PORT on node 0, where nodes meet and check the variable GRAFTWORK_CLUSTER_SECRET.",
        aliases=("nccl_init_addr",),
    )
    node_silence_timeout: int = option(
        10, "Seconds without a packet from a node after which it is lost.", minimum=2, maximum=120
    )

    def __post_init__(self) -> None:
        if self.node_rank >= self.nnodes:
            raise ConfigurationError(
                f"node_rank={self.node_rank} needs nnodes of {self.node_rank + 1} or more, as "
                f"nodes count from 0. It is {self.nnodes}."
            )
        if self.nnodes > 1 and not self.dist_init_addr:
            raise ConfigurationError(
                f"nnodes={self.nnodes} needs dist_init_addr: the same HOST:PORT of node 0 on every "
                "node. Under rank_launcher=torchrun, give nnodes and node_rank to torchrun alone."
            )


def from_flags(options: NodeOptions) -> Node:
    if options.nnodes > 1:
        check_address(split_address(options.dist_init_addr or "")[0])
    return Node(rank=options.node_rank, count=options.nnodes)


def from_torchrun(_: NodeOptions) -> Node:
    rank, count = _place("RANK", "WORLD_SIZE")
    local_rank, local_count = _place("LOCAL_RANK", "LOCAL_WORLD_SIZE")
    if local_count > count:
        raise ConfigurationError(f"LOCAL_WORLD_SIZE={local_count} is above WORLD_SIZE={count}.")
    host = master_address()[0]
    if local_count < count:
        check_address(host)
    return Node(rank=rank, count=count, local_rank=local_rank, local_count=local_count)


def master_address() -> tuple[str, int]:
    return _variable("MASTER_ADDR"), _number("MASTER_PORT")


def _place(index_name: str, count_name: str) -> tuple[int, int]:
    index, count = _number(index_name), _number(count_name)
    if index >= count:
        raise ConfigurationError(f"{index_name}={index} must be below {count_name}={count}.")
    return index, count


def _number(name: str) -> int:
    if not (text := _variable(name)).isdecimal() or int(text) > 65535:
        raise ConfigurationError(f"{name} can't be {text!r}. Give a number from 0 to 65535.")
    return int(text)


def _variable(name: str) -> str:
    if not (text := os.environ.get(name)):
        raise ConfigurationError(
            f"rank_launcher=torchrun needs the variable {name}. Start it as "
            "`torchrun --nproc-per-node N -m graftwork serve ...`, or leave rank_launcher out."
        )
    return text
