"""Node 0's one listening socket. Nodes call it to meet, and then ranks to use the table."""

import logging
import socket
import threading
import time
from contextlib import closing, suppress
from ipaddress import ip_address

from graftwork.api import ConfigurationError, EngineError
from graftwork_distributed_nodes.addresses import Address, join_address, resolve
from graftwork_distributed_nodes.messages import Answer, JoinAsNode, UseStore
from graftwork_distributed_nodes.table import Operation, Table
from graftwork_distributed_nodes.wire import Wire, WrongSecret
from graftwork_hardware_host.network import SECRET, secret

logger = logging.getLogger("graftwork")

_POLL_SECONDS = 0.05
_MAX_UNPROVEN = 64
"""Callers that have not yet shown the secret. More wait in the kernel's queue."""


class Hub:
    def __init__(self, address: Address, count: int, silence: int) -> None:
        self._listener = _listen(address)
        self.address: Address = self._listener.getsockname()[:2]
        self._count = count
        self._silence = silence
        self._secret = secret()
        self._table = Table()
        self._unproven = threading.Semaphore(_MAX_UNPROVEN)
        self._lock = threading.Lock()
        self._waiting: dict[int, Wire] = {}
        self._is_open = True
        """To further nodes."""
        self._last_refusal = ""
        self._closed = threading.Event()
        self._acceptor = threading.Thread(target=self._accept, name="graftwork-hub", daemon=True)
        self._acceptor.start()

    def gather(self, timeout: float) -> dict[int, Wire]:
        """A wire to each other node. One that leaves while others are awaited may come again."""
        logger.info("Waiting at %s for the other nodes.", join_address(self.address))
        deadline = time.monotonic() + timeout
        while True:
            with self._lock:
                self._forget_the_gone()
                missing = [node for node in range(1, self._count) if node not in self._waiting]
                if not missing or time.monotonic() > deadline:
                    wires, self._waiting, self._is_open = self._waiting, {}, False
                    break
            time.sleep(_POLL_SECONDS)
        refusal = self._absence(missing, timeout) if missing else None
        for wire in wires.values():
            with suppress(OSError):
                wire.send(Answer("timed out", refusal) if refusal else Answer("met"))
            if refusal:
                wire.close()
        if refusal:
            raise EngineError(refusal)
        return wires

    def close(self) -> None:
        self._closed.set()
        self._acceptor.join()
        self._listener.close()
        with self._lock:
            self._is_open = False
            for wire in self._waiting.values():
                wire.close()

    def _absence(self, missing: list[int], timeout: float) -> str:
        who = f"Node{'s' * (len(missing) > 1)} {', '.join(map(str, missing))} of {self._count}"
        if self._last_refusal:
            hint = f"The last caller was refused: {self._last_refusal}"
        elif ip_address(self.address[0]).is_loopback:
            hint = "That is a loopback address, which other machines can't reach."
        else:
            hint = "Start every node with that address, and let them reach its port."
        where = join_address(self.address)
        return f"{who} did not come to {where} within dist_timeout ({timeout:g} s). {hint}"

    def _accept(self) -> None:
        while not self._closed.is_set():
            if not self._unproven.acquire(timeout=_POLL_SECONDS):
                continue
            try:
                connection, caller = self._listener.accept()
            except OSError as error:
                self._unproven.release()
                if not isinstance(error, TimeoutError):  # Perhaps out of descriptors.
                    self._closed.wait(_POLL_SECONDS)
                continue
            threading.Thread(target=self._answer, args=(connection, caller[0]), daemon=True).start()

    def _answer(self, connection: socket.socket, caller: str) -> None:
        try:
            wire = Wire(connection, self._secret, is_caller=False)
        except WrongSecret:
            self._note_refusal(f"{caller} has another {SECRET}.")
            return
        except OSError:  # Such as a probe of the port.
            return
        finally:
            self._unproven.release()
        try:
            wish = wire.receive(JoinAsNode | UseStore)
            if isinstance(wish, UseStore):
                self._serve_table(wire)
            elif refusal := self._seat(wish, wire):
                self._note_refusal(f"{caller} was told: {refusal.reason}")
                with closing(wire):
                    wire.send(refusal)
        except OSError:
            wire.close()

    def _seat(self, node: JoinAsNode, wire: Wire) -> Answer | None:
        if node.count != self._count or not 0 < node.rank < self._count:
            return Answer(
                "mistaken",
                f"nnodes is {self._count} on node 0 and {node.count} on node {node.rank}. "
                "Give them all the same.",
            )
        wire.break_after_silence(self._silence)
        with self._lock:
            if not self._is_open:  # It may be about to end, and be started again.
                return Answer("busy", "node 0 already has all its nodes")
            self._forget_the_gone()
            if self._waiting.setdefault(node.rank, wire) is not wire:
                return Answer("mistaken", f"Another node has node_rank={node.rank}. Change one.")
        return None

    def _forget_the_gone(self) -> None:
        for node, wire in tuple(self._waiting.items()):
            if wire.has_news:  # One that waits says nothing.
                self._waiting.pop(node).close()

    def _serve_table(self, wire: Wire) -> None:
        wire.set_timeout(None)
        while True:
            wire.send(self._table.apply(wire.receive(Operation)))

    def _note_refusal(self, reason: str) -> None:
        if reason != self._last_refusal:
            self._last_refusal = reason
            logger.warning("A caller was refused: %s", reason)


def _listen(address: Address) -> socket.socket:
    try:
        host = resolve(address[0])
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, address[1]), family=family, backlog=1024)
    except OSError as error:
        raise ConfigurationError(
            f"Node 0 can't listen on {join_address(address)}: {error.strerror}. The nodes must "
            "meet at one of its own addresses, on a free port."
        ) from None
    listener.settimeout(_POLL_SECONDS)
    return listener
