"""Compiles each grammar in a process of its own, which may run away or crash at no one's cost.

A parent process, run as `python -m`, builds the backend once. It then forks for each socket that
it is handed, and the fork answers the one grammar on that socket.
"""

import os
import resource
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import warnings
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import cast

import msgspec

from graftwork.api import EngineError, RequestError
from graftwork.api.grammar import Grammar, GrammarBackend, GrammarContext
from graftwork.registry import Entry, Setup
from graftwork.registry.settings import GrammarOptions

MAX_COMPILE_BYTES = 4 * 2**30
MAX_COMPILED_BYTES = 2**28

_COMPILED, _REFUSED = b"c", b"r"
_GREETING = struct.Struct("id")
"""The fork's pid and when it started, which a busy engine may read much later."""
_POLL_MILLISECONDS = 50
_MAX_MESSAGE_LENGTH = 600


def build_backend(setup: Setup, entry: Entry, context: GrammarContext) -> GrammarBackend:
    return cast(GrammarBackend, setup.build(entry, context))


def refusal(error: BaseException) -> str:
    return f"It doesn't compile: {str(error).strip()[:_MAX_MESSAGE_LENGTH] or repr(error)}"


def can_isolate(setup: Setup, entry: Entry) -> bool:
    """Whether another process can find the backend, which a plugin object's it can't."""
    plugins = _importable_plugins(setup)
    if len(plugins) == len(setup.given.get("plugins", ())):
        return True
    return Setup({"plugins": plugins}).registry.find("grammar", entry.name) is not None


class Sandbox:
    """Safe from any thread."""

    def __init__(self, setup: Setup, entry: Entry, context: GrammarContext) -> None:
        self._timeout = setup.get(GrammarOptions).grammar_compile_timeout
        own = [e.provider.options for e in setup.registry.entries("grammar") if e.provider.options]
        options = {name: value for cls in own for name, value in vars(setup.get(cls)).items()}
        options |= {
            "plugins": _importable_plugins(setup),
            "disable_plugins": setup.given.get("disable_plugins"),
            "grammar_compile_timeout": self._timeout,
        }
        fields = {k: v for k, v in vars(context).items() if k not in ("options", "build")}
        self._brief = options, entry.name, fields
        self._lock = threading.Lock()
        self._parent: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._is_closed = False

    def start(self) -> socket.socket:
        """Start the parent process, unless it is running."""
        with self._lock:
            if self._is_closed:
                raise EngineError("The engine is shutting down.")
            if self._parent is None or self._parent[0].poll() is not None:
                self._stop()
                self._parent = _spawn(msgspec.msgpack.encode(self._brief))
            return self._parent[1]

    def compile(self, grammar: Grammar, abandoned: threading.Event) -> bytes:
        ours, theirs = socket.socketpair()
        with ours, ours.makefile("rb") as replies:
            with theirs:
                socket.send_fds(self.start(), [b"."], [theirs.fileno()])
            ours.sendall(msgspec.msgpack.encode(grammar))
            ours.shutdown(socket.SHUT_WR)
            if not (greeting := replies.read(_GREETING.size)):
                raise EngineError("The process that compiles grammars has ended.")
            pid, started = _GREETING.unpack(greeting)
            _await_fork(ours, pid, abandoned)
            size = int.from_bytes(replies.read(8))
            verdict, reply = replies.read(1), replies.read(size)
        if verdict and len(reply) == size:
            if verdict == _COMPILED:
                return reply
            raise RequestError(reply.decode())
        if time.monotonic() - started >= self._timeout:
            raise RequestError(
                f"Compiling it takes over grammar_compile_timeout ({self._timeout:g} s). "
                "Simplify it, or raise that."
            )
        raise RequestError("It crashed the compiler, or took too much memory. Simplify it.")

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._stop()

    def _stop(self) -> None:
        if self._parent:
            (process, control), self._parent = self._parent, None
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            control.close()


def _await_fork(connection: socket.socket, pid: int, abandoned: threading.Event) -> None:
    """Until it answers or ends. While its socket is silent it lives, so `pid` is still its own."""
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    while not poller.poll(_POLL_MILLISECONDS):
        if abandoned.is_set():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            return


def _importable_plugins(setup: Setup) -> list[str]:
    given = setup.given.get("plugins", ())
    names = (plugin.__name__ if isinstance(plugin, ModuleType) else plugin for plugin in given)
    return [name for name in names if isinstance(name, str) and name != "__main__"]


def _spawn(brief: bytes) -> tuple[subprocess.Popen[bytes], socket.socket]:
    ours, theirs = socket.socketpair()
    search_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
            stdin=subprocess.PIPE,
            pass_fds=[theirs.fileno()],
            env={**os.environ, "PYTHONPATH": search_path},
            start_new_session=True,
        )
    assert process.stdin
    with process.stdin:
        process.stdin.write(brief)
    return process, ours


def _serve(control: socket.socket) -> None:
    options, name, fields = msgspec.msgpack.decode(sys.stdin.buffer.read())
    setup = Setup(options)
    backend = build_backend(setup, setup.lookup("grammar", name), GrammarContext(**fields))
    # The other threads are libraries' idle pools, and a fork that hangs meets its time limit.
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as client:
            if os.fork() == 0:
                try:
                    control.close()
                    _answer(client, backend, setup.get(GrammarOptions).grammar_compile_timeout)
                finally:
                    os._exit(0)
    os.killpg(0, signal.SIGKILL)  # The engine is gone. This group holds only the forks.


def _answer(client: socket.socket, backend: GrammarBackend, timeout: float) -> None:
    grammar = msgspec.msgpack.decode(client.makefile("rb").read(), type=Grammar)
    client.sendall(_GREETING.pack(os.getpid(), time.monotonic()))
    _limit(timeout)
    try:
        verdict, reply = _COMPILED, backend.compile(grammar)
        if len(reply) > MAX_COMPILED_BYTES:
            raise MemoryError(f"the result takes over {MAX_COMPILED_BYTES >> 20} MiB. Simplify it.")
    except Exception as error:
        verdict, reply = _REFUSED, refusal(error).encode(errors="replace")
    signal.setitimer(signal.ITIMER_REAL, 0)
    client.sendall(len(reply).to_bytes(8) + verdict)
    client.sendall(reply)


def _limit(seconds: float) -> None:
    # The default action ends the process, even inside a library that holds the GIL.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError, ValueError):  # No /proc, or a lower limit is in force.
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + MAX_COMPILE_BYTES,) * 2)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
