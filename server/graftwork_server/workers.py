"""The other HTTP processes of `--tokenizer-worker-num`, which share the port and the step loop.

Each is a fork, made before there is any thread, so it has the first process's socket, options and
plugins. It is sent a ticket for the engine, answers once it serves, and drains at end of file.
"""

import logging
import os
import select
import signal
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import NoReturn, Self

from graftwork import Engine
from graftwork.api import ConfigurationError, EngineError

logger = logging.getLogger("graftwork.server")

EXIT_SECONDS = 6
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Orders:
    """A worker's end of the line to the first process."""

    def __init__(self, line: socket.socket) -> None:
        self._line = line

    def wait_for_ticket(self) -> str:
        """Empty if the server stops first."""
        with self._line.makefile("rb") as file:
            return os.fsdecode(file.readline().removesuffix(b"\n"))

    def report_ready(self) -> None:
        with suppress(OSError):
            self._line.sendall(b"!")

    def say_stop(self, timeout: float) -> bool:
        return _is_readable(self._line, timeout)


class _Worker:
    def __init__(self, work: Callable[[Orders], None], others: Iterable["_Worker"]) -> None:
        self.line, theirs = socket.socketpair()
        self.seat = ExitStack()
        self.is_ready = False
        self._status: int | None = None
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        try:
            self.pid = os.fork()
            if self.pid == 0:
                for worker in (self, *others):
                    worker.line.close()
                _run(work, Orders(theirs))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()

    def poll(self) -> int | None:
        """Its exit status, once it has one. By then its requests have been aborted."""
        if self._status is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            if pid:
                self._status = os.waitstatus_to_exitcode(status)
                self.seat.close()
        return self._status


class Workers:
    def __init__(self, count: int, work: Callable[[Orders], None]) -> None:
        self._workers: list[_Worker] = []
        try:
            for _ in range(count):
                self._workers.append(_Worker(work, self._workers))
        except OSError as error:
            self.__exit__()
            raise ConfigurationError(
                f"An HTTP worker can't be started: {error.strerror}. Lower --tokenizer-worker-num."
            ) from None

    def invite(self, engine: Engine) -> None:
        for worker in self._workers:
            ticket = worker.seat.enter_context(engine.share())
            with suppress(OSError):  # `check` reports a dead one.
                worker.line.sendall(os.fsencode(ticket) + b"\n")

    @property
    def are_ready(self) -> bool:
        for worker in self._workers:
            if not worker.is_ready and _is_readable(worker.line, 0):
                with suppress(OSError):
                    worker.is_ready = bool(worker.line.recv(1))
        return all(worker.is_ready for worker in self._workers)

    def check(self) -> None:
        for worker in self._workers:
            if (status := worker.poll()) is not None:
                how = f"signal {-status}" if status < 0 else f"status {status}"
                raise EngineError(
                    f"The HTTP worker {worker.pid} has ended with {how}, so the server stops too."
                )

    def stop(self, timeout: float) -> bool:
        """Have them take no more requests, and say whether all have exited within `timeout`."""
        for worker in self._workers:
            with suppress(OSError):
                worker.line.shutdown(socket.SHUT_WR)
        deadline = time.monotonic() + timeout
        while None in [worker.poll() for worker in self._workers]:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.02)
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.stop(EXIT_SECONDS)
        finally:
            for worker in self._workers:
                if worker.poll() is None:
                    os.kill(worker.pid, signal.SIGKILL)
                    os.waitpid(worker.pid, 0)
                worker.seat.close()
                worker.line.close()


def _run(work: Callable[[Orders], None], orders: Orders) -> NoReturn:
    """Never returns into the first process's stack, of which it has a copy."""
    status = 1
    try:
        # A supervisor may signal every process at once, and the first one leads the draining.
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        work(orders)
        status = 0
    except (ConfigurationError, EngineError) as error:
        logger.error("An HTTP worker can't go on. %s", error)
    except Exception:
        logger.exception("An HTTP worker has failed.")
    finally:
        os._exit(status)


def _is_readable(line: socket.socket, timeout: float) -> bool:
    return bool(select.select([line], [], [], timeout)[0])
