"""Has NIXL carry KV between servers, over RDMA where there is any."""

from collections.abc import Iterator
from importlib.util import find_spec

from graftwork.api import Provider, hookimpl


@hookimpl
def graftwork_kv_transfers() -> Iterator[Provider]:
    yield Provider(
        "nixl",
        "graftwork_distributed_nixl._transfer:NixlTransfer",
        summary="NIXL with UCX: RDMA, shared memory or TCP",
        check=lambda: None if find_spec("nixl") else "the nixl package is not installed",
    )
