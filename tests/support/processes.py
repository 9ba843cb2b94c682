"""Other processes, and ports for them."""

import socket
from contextlib import suppress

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


def free_port():
    """One that stays free: the kernel hands out none so low, and other tests see our claim."""
    for port in range(20000, 30000):
        claim = socket.socket(type=socket.SOCK_DGRAM)
        with suppress(OSError):
            claim.bind(("127.0.0.1", port))
            socket.create_server(("127.0.0.1", port)).close()
            _claims.append(claim)
            return port
        claim.close()
    raise OSError("No port is free.")
