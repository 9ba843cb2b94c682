"""Each node starts its own ranks, and all meet at node 0. They differ in how that is found."""

import hmac
import logging
import os
import socket
from abc import abstractmethod
from contextlib import closing
from datetime import timedelta
from functools import cached_property, partial
from typing import Any

import psutil

from graftwork.api import EngineError, Launcher, LauncherContext, NodeLink, Rendezvous
from graftwork_distributed_local.launcher import LocalLauncher
from graftwork_distributed_nodes.addresses import Address, join_address, split_address
from graftwork_distributed_nodes.calling import call, join
from graftwork_distributed_nodes.hub import Hub
from graftwork_distributed_nodes.link import WireLink
from graftwork_distributed_nodes.messages import UseStore
from graftwork_distributed_nodes.options import master_address
from graftwork_distributed_nodes.table import Set, ask, await_value
from graftwork_distributed_nodes.wire import Wire
from graftwork_hardware_host.network import secret

logger = logging.getLogger("graftwork")

_ADDRESS_FILE = "node-0"
_PORT_KEY = "graftwork/port"
_REPLICAS_KEY = "port for replicas"


def tcp(context: LauncherContext) -> Launcher:
    if context.node.count > 1:
        return _AtAddress(context)
    if context.rank == 0:
        logger.warning("dist_init_addr has no effect with nnodes=1.")
    return LocalLauncher(context)


def torchrun(context: LauncherContext) -> Launcher:
    return _UnderTorchrun(context) if context.node.count > 1 else LocalLauncher(context)


class _NodesLauncher(LocalLauncher):
    @abstractmethod
    def _open_hub(self) -> Hub: ...

    @abstractmethod
    def _find_hub(self) -> Address:
        """Asked again before each call."""

    @property
    def _silence(self) -> int:
        return int(self.context.options.node_silence_timeout)

    def link_nodes(self) -> NodeLink:
        node, timeout = self.context.node, self.context.timeout
        if node.rank:
            wire, address = join(self._find_hub, node, timeout, self._silence)
            self._tell_ranks(address)
            return WireLink({0: wire}, self._silence)
        hub = self._open_hub()
        try:
            self._tell_ranks(hub.address)
            return WireLink(hub.gather(timeout), self._silence, on_close=hub.close)
        except BaseException:
            hub.close()
            raise

    def link_replicas(self) -> NodeLink:
        """Node 0 listens on a free port of the same address, until the others have come."""
        node, timeout = self.context.node, self.context.timeout
        try:
            with closing(self._call_table()) as table:
                host = self._first_address[0]
                if node.rank:
                    address = host, int(await_value(partial(ask, table), _REPLICAS_KEY, timeout))
                    wires = {0: join(lambda: address, node, timeout, self._silence)[0]}
                else:
                    with closing(Hub((host, 0), node.count, self._silence)) as hub:
                        ask(table, Set(_REPLICAS_KEY, b"%d" % hub.address[1]))
                        wires = hub.gather(timeout)
        except (EngineError, OSError, RuntimeError) as error:
            raise EngineError(
                f"The nodes have met, but could not link their replicas within dist_timeout "
                f"({timeout:g} s). Open every TCP port between the nodes."
            ) from error
        return WireLink(wires, self._silence)

    def rendezvous(self) -> Rendezvous:
        from graftwork_distributed_nodes.store import WireStore  # Only a rank needs torch.

        wire = self._call_table()
        _keep_nccl_to(wire)
        store = WireStore(wire, self.context.timeout)
        # The first rank's salt holds, so nothing that is signed now is good for a later engine.
        salt = store.compare_set("salt", b"", os.urandom(32))
        key = secret() and hmac.digest(secret(), b"graftwork ranks" + salt, "sha256")
        return Rendezvous(store=store, address=wire.local_address, key=key)

    def _call_table(self) -> Wire:
        wire = call(self._first_address)
        wire.send(UseStore())
        wire.set_timeout(None)
        return wire

    @property
    def _first_address(self) -> Address:
        """That at which the nodes met."""
        return split_address((self.context.directory / _ADDRESS_FILE).read_text())

    def _tell_ranks(self, address: Address) -> None:
        (self.context.directory / _ADDRESS_FILE).write_text(join_address(address))


class _AtAddress(_NodesLauncher):
    def _open_hub(self) -> Hub:
        return Hub(self._find_hub(), self.context.node.count, self._silence)

    def _find_hub(self) -> Address:
        return split_address(self.context.options.dist_init_addr)


class _UnderTorchrun(_NodesLauncher):
    """torchrun mostly has its own store on MASTER_PORT. Then ours is a free one, named there."""

    def _open_hub(self) -> Hub:
        store, count = self._agent_store, self.context.node.count
        hub = Hub((self._host, 0 if store else master_address()[1]), count, self._silence)
        if store:
            store.set(_PORT_KEY, str(hub.address[1]))
        return hub

    def _find_hub(self) -> Address:
        if not (store := self._agent_store):
            return self._host, master_address()[1]
        try:
            return self._host, int(store.get(_PORT_KEY))
        except RuntimeError:
            raise EngineError(
                f"torchrun's rank 0 started no engine within dist_timeout "
                f"({self.context.timeout:g} s). Its log may say why."
            ) from None

    @property
    def _host(self) -> str:
        node = self.context.node
        return "127.0.0.1" if node.local_count == node.count else master_address()[0]

    @cached_property
    def _agent_store(self) -> Any:
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            return None
        from torch._C._distributed_c10d import TCPStore

        try:
            return TCPStore(*master_address(), timeout=timedelta(seconds=self.context.timeout))
        except RuntimeError as error:
            where = join_address(master_address())
            raise EngineError(f"torchrun's store at {where} can't be reached.") from error


def _keep_nccl_to(wire: Wire) -> None:
    """NCCL takes its interface from nowhere else, and may guess one that leads nowhere."""
    for name, addresses in psutil.net_if_addrs().items():
        for one in addresses:
            if one.address.partition("%")[0] == wire.local_address:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")
                family = "AF_INET6" if one.family == socket.AF_INET6 else "AF_INET"
                os.environ.setdefault("NCCL_SOCKET_FAMILY", family)
