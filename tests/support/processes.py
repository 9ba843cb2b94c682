"""Other processes, and ports for them."""

import socket
from contextlib import ExitStack, suppress

import psutil

_claims = []


def descendants():
    return set(psutil.Process().children(recursive=True))


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def have_ended(processes):
    return not any(map(is_running, processes))


def free_port(count=1):
    """The first of so many in a row. They stay free, as the kernel hands out none so low.

    Other tests leave them alone, because this process holds the UDP ports of the same numbers.
    """
    for first in range(20000, 30000):
        with ExitStack() as claims, suppress(OSError):
            for port in range(first, first + count):
                claim = claims.enter_context(socket.socket(type=socket.SOCK_DGRAM))
                claim.bind(("127.0.0.1", port))
                socket.create_server(("127.0.0.1", port)).close()
            _claims.append(claims.pop_all())
            return first
    raise OSError("No port is free.")
