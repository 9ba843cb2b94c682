"""One Mooncake engine, which reads other engines' buffers without a metadata server."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor

import msgspec
from mooncake.engine import TransferEngine

from graftwork.api import ConfigurationError, TransferContext
from graftwork_distributed_zmq.carrier import Carrier
from graftwork_distributed_zmq.transfer import LinkedTransfer
from graftwork_hardware_host.network import bracketed

logger = logging.getLogger("graftwork")

_MAX_READS = 64
"""Each prefill replica is read by one thread at a time."""


class MooncakeTransfer(LinkedTransfer):
    name = "mooncake"

    def build_carrier(self) -> Carrier:
        if self.context.host in ("0.0.0.0", "::"):
            raise ConfigurationError(
                "Mooncake tells other servers where to find this one. Set disaggregation_host to "
                "an address of this machine that they can reach."
            )
        logger.warning(
            "Mooncake listens on every interface, whatever disaggregation_host is, and checks no "
            "secret. Use the mooncake transfer only on a network that you trust."
        )
        return _Engine(self.context)


class _Address(msgspec.Struct):
    session: str
    start: int


class _Engine(Carrier):
    def __init__(self, context: TransferContext) -> None:
        self._start = context.buffer.ctypes.data
        self._engine = engine = TransferEngine()
        host = bracketed(context.host)
        devices = context.options.disaggregation_ib_device or ""
        if code := engine.initialize(host, "P2PHANDSHAKE", "rdma" if devices else "tcp", devices):
            raise ConfigurationError(
                f"Mooncake can't start (code {code}). Check disaggregation_host and "
                "disaggregation_ib_device."
            )
        if code := engine.register_memory(self._start, len(context.buffer)):
            raise ConfigurationError(
                f"Mooncake can't register the buffer (code {code}). Lower disaggregation_buffer_mb."
            )
        self._threads = ThreadPoolExecutor(_MAX_READS, "graftwork-mooncake")
        session = f"{host}:{engine.get_rpc_port()}"
        self.address = msgspec.msgpack.encode(_Address(session, self._start))

    async def read(self, address: bytes, source: int, target: int, size: int) -> None:
        peer = msgspec.msgpack.decode(address, type=_Address)
        ours, theirs = self._start + target, peer.start + source
        read = self._engine.transfer_sync_read
        reading = self._threads.submit(read, peer.session, ours, theirs, size)
        if code := await asyncio.wrap_future(reading):
            raise OSError(f"Mooncake couldn't read from {peer.session} (code {code}).")

    def close(self) -> None:
        self._threads.shutdown()
        self._engine.unregister_memory(self._start)
        del self._engine
