"""How the other nodes, and all ranks, reach node 0."""

import logging
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack

from graftwork.api import ConfigurationError, EngineError, Node
from graftwork_distributed_nodes.addresses import Address, join_address, resolve
from graftwork_distributed_nodes.messages import Answer, JoinAsNode
from graftwork_distributed_nodes.wire import HANDSHAKE_SECONDS, Stranger, Wire, WrongSecret
from graftwork_hardware_host.network import SECRET, secret

logger = logging.getLogger("graftwork")

_RETRY_SECONDS = 0.1
_ERRORS = {"mistaken": ConfigurationError, "busy": ConnectionError, "timed out": EngineError}


def call(address: Address, timeout: float = HANDSHAKE_SECONDS) -> Wire:
    connection = socket.create_connection((resolve(address[0]), address[1]), timeout)
    # TCP lets a socket reach itself, on a port of this machine that nothing listens on yet.
    if connection.getsockname() == connection.getpeername():
        connection.close()
        raise ConnectionRefusedError("Connection refused")
    return Wire(connection, secret(), is_caller=True)


def join(
    find: Callable[[], Address], node: Node, timeout: float, silence: int
) -> tuple[Wire, Address]:
    """Calls until node 0 is there, and then waits for as long as that one waits for the rest."""
    deadline, announced = time.monotonic() + timeout, None
    while True:
        address = find()
        where = join_address(address)
        if where != announced:
            logger.info("Calling node 0 at %s.", announced := where)
        try:
            left = max(deadline - time.monotonic(), _RETRY_SECONDS)
            return _take_seat(call(address, min(left, HANDSHAKE_SECONDS)), node, silence), address
        except WrongSecret:
            raise ConfigurationError(
                f"Node 0 at {where} has another secret. Give every node the same {SECRET}."
            ) from None
        except Stranger:
            raise ConfigurationError(
                f"What listens at {where} is not node 0, or is another version of Graftwork. "
                "Check the address, whose port is not the HTTP server's."
            ) from None
        except OSError as error:  # Its name may not resolve yet, either.
            if time.monotonic() > deadline:
                raise EngineError(
                    f"Node {node.rank} could not join node 0 at {where} within dist_timeout "
                    f"({timeout:g} s): {error.strerror or error}. Start node 0 with that address."
                ) from None
        time.sleep(_RETRY_SECONDS)


def _take_seat(wire: Wire, node: Node, silence: int) -> Wire:
    with ExitStack() as on_failure:
        on_failure.callback(wire.close)
        wire.break_after_silence(silence)
        wire.send(JoinAsNode(node.rank, node.count))
        wire.set_timeout(None)
        answer: Answer = wire.receive(Answer)
        if error := _ERRORS.get(answer.outcome):
            raise error(answer.reason)
        on_failure.pop_all()
    return wire
