"""Has Mooncake's transfer engine carry KV between servers."""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec

from graftwork.api import Provider, hookimpl, option


@dataclass(frozen=True)
class MooncakeOptions:
    """KV transfers with Mooncake."""

    disaggregation_ib_device: str | None = option(
        None, "RDMA devices, such as mlx5_0,mlx5_1. Default: Mooncake's choice, or else TCP."
    )


@hookimpl
def graftwork_kv_transfers() -> Iterator[Provider]:
    yield Provider(
        "mooncake",
        "graftwork_distributed_mooncake._transfer:MooncakeTransfer",
        summary="Mooncake's transfer engine: RDMA or TCP",
        options=MooncakeOptions,
        check=lambda: None if find_spec("mooncake") else "Mooncake's package is not installed",
    )
