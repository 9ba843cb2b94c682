"""Brings a request's halves together over ZeroMQ. Other transfers build on `transfer.py`."""

from collections.abc import Iterator

from graftwork.api import Capability, Provider, hookimpl


@hookimpl
def graftwork_kv_transfers() -> Iterator[Provider]:
    yield Provider(
        "zmq",
        "graftwork_distributed_zmq.transfer:LinkedTransfer",
        summary="Over TCP, on the bootstrap port",
    )
    yield Provider(
        "fake",
        "graftwork_distributed_zmq._fake:FakeTransfer",
        summary="Moves nothing, so that one server can be timed alone. The output is nonsense",
        capabilities={Capability.ALONE},
    )
