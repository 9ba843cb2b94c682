"""A listening socket, and uvicorn on a thread to serve it."""

import logging
import os
import socket
import threading
from contextlib import suppress
from typing import Self

import uvicorn
from starlette.types import ASGIApp

from graftwork.api import ConfigurationError

BACKLOG = 4096
MAX_DESCRIPTORS = 65536
KEEP_ALIVE_SECONDS = 75
"""Longer than the 60 s after which common proxies drop an idle connection, so they close first."""


class Listener:
    def __init__(self, host: str, port: int) -> None:
        self._socket = _listen(host, port)
        self.port: int = self._socket.getsockname()[1]
        self.url = f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"
        self._running: tuple[uvicorn.Server, threading.Thread] | None = None

    def start(self, app: ASGIApp, log_level: str) -> None:
        _allow_many_connections()
        config = uvicorn.Config(
            app,
            log_config=None,
            log_level=log_level,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            ws="none",
            lifespan="off",
        )
        server = uvicorn.Server(config)
        # A daemon, so that a client which has stopped reading can't keep the process alive.
        thread = threading.Thread(
            target=server.run, args=([self._socket],), name="http", daemon=True
        )
        thread.start()
        self._running = server, thread

    @property
    def is_serving(self) -> bool:
        return self._running is not None and self._running[1].is_alive()

    def stop(self, timeout: float) -> bool:
        """Take no more requests, and say whether those in flight have ended within `timeout`."""
        if self._running:
            server, thread = self._running
            server.should_exit = True
            thread.join(timeout)
        return not self.is_serving

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.stop(timeout=1):
            self._socket.close()


def leave_out_of_access_log(prefixes: tuple[str, ...]) -> None:
    def is_wanted(record: logging.LogRecord) -> bool:
        match record.args:
            case (_client, _method, str(path), *_):
                return not path.startswith(prefixes)
        return True

    logging.getLogger("uvicorn.access").addFilter(is_wanted)


def _allow_many_connections() -> None:
    """Each takes a descriptor, and the usual soft limit on those is 1,024."""
    with suppress(ImportError, OSError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = MAX_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(MAX_DESCRIPTORS, hard)
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _listen(host: str, port: int) -> socket.socket:
    if not host:  # It would mean every interface, and is more likely a variable that isn't set.
        raise ConfigurationError("--host is empty. Give 127.0.0.1, or 0.0.0.0 for every interface.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # asyncio turns off Nagle's algorithm, which delays chunks, only if the protocol is spelt out.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        if os.name == "posix":
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
        listener.listen(BACKLOG)
    except (OSError, TypeError) as error:  # The latter for a name that can't be encoded.
        listener.close()
        reason = getattr(error, "strerror", None) or error
        raise ConfigurationError(
            f"Can't listen on {host} port {port}: {reason}. Give another --host or --port."
        ) from None
    return listener
