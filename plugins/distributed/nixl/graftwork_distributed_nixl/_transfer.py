"""One NIXL agent, which reads other agents' buffers."""

import asyncio
import logging
import uuid

import msgspec
import nixl

from graftwork.api import ConfigurationError, TransferContext
from graftwork_distributed_zmq.carrier import Carrier
from graftwork_distributed_zmq.transfer import LinkedTransfer

logger = logging.getLogger("graftwork")

_POLL_SECONDS = 0.001


class NixlTransfer(LinkedTransfer):
    name = "nixl"

    def build_carrier(self) -> Carrier:
        logger.warning(
            "UCX listens on the interfaces of UCX_NET_DEVICES, by default all, and checks no "
            "secret. Use the nixl transfer only on a network that you trust."
        )
        try:
            return _Agent(self.context)
        except Exception as error:  # NIXL's have no base of their own.
            raise ConfigurationError(f"NIXL can't start with UCX: {error}") from error


class _Address(msgspec.Struct):
    metadata: bytes
    start: int


class _Agent(Carrier):
    def __init__(self, context: TransferContext) -> None:
        self._start = context.buffer.ctypes.data
        self._agent = nixl.nixl_agent(uuid.uuid4().hex, nixl.nixl_agent_config(backends=["UCX"]))
        region = (self._start, len(context.buffer), 0, "")
        self._region = self._agent.register_memory([region], "DRAM")
        self._peers: dict[bytes, str] = {}
        self.address = msgspec.msgpack.encode(
            _Address(self._agent.get_agent_metadata(), self._start)
        )

    async def read(self, address: bytes, source: int, target: int, size: int) -> None:
        agent = self._agent
        try:
            peer = msgspec.msgpack.decode(address, type=_Address)
            if address not in self._peers:
                self._peers[address] = agent.add_remote_agent(peer.metadata)
            ours = agent.get_xfer_descs([(self._start + target, size, 0)], "DRAM")
            theirs = agent.get_xfer_descs([(peer.start + source, size, 0)], "DRAM")
            handle = agent.initialize_xfer("READ", ours, theirs, self._peers[address])
            try:
                state = agent.transfer(handle)
                while state == "PROC":
                    await asyncio.sleep(_POLL_SECONDS)
                    state = agent.check_xfer_state(handle)
            finally:
                handle.release()
        except Exception as error:
            self.forget(address)
            raise OSError(f"{type(error).__name__}: {error}") from error
        if state != "DONE":
            raise OSError("NIXL reports an error.")

    def forget(self, address: bytes) -> None:
        if name := self._peers.pop(address, None):
            try:
                self._agent.remove_remote_agent(name)
            except Exception as error:  # NIXL drops a peer itself when it sees it go.
                logger.debug("NIXL couldn't remove a peer: %s", error)

    def close(self) -> None:
        for address in list(self._peers):
            self.forget(address)
        self._agent.deregister_memory(self._region)
        del self._agent
