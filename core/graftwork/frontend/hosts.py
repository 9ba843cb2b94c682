"""Where the step loop runs: in a child process, on a thread, or as another engine's."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from abc import ABC, abstractmethod
from contextlib import ExitStack, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec

from graftwork.api import ConfigurationError, EngineError
from graftwork.registry import Setup
from graftwork.registry.settings import ReplicaOptions
from graftwork.transport.link import Link
from graftwork.transport.local import local_links
from graftwork.transport.messages import Failed, FromLoop, Ready, Stop, ToLoop
from graftwork.transport.sockets import (
    OWNER,
    SocketLink,
    frontend_link,
    loop_address,
    private_directory,
)

POLL_SECONDS = 0.1
STOP_SECONDS = 10.0


class Host(ABC):
    link: Link[ToLoop, FromLoop]
    directory: Path | None = None
    """A private one that is removed when the loop ends, if it has one."""
    seat = OWNER
    is_asked_to_stop = False
    """Whether another node is about to leave."""
    _early: tuple[FromLoop, ...] = ()
    """What arrived together with `Ready`."""

    def receive(self, timeout: float = POLL_SECONDS) -> list[FromLoop]:
        """What arrives within a moment. Raises `EngineError` once the loop has died unheard."""
        if self._early:
            early, self._early = self._early, ()
            return list(early)
        fate = self._fate()  # Asked first, so that its last words are still read.
        messages = self.link.receive(POLL_SECONDS if fate else timeout)
        if fate and not messages:
            raise EngineError(f"The step loop {fate}.")
        return messages

    def wait_until_ready(self) -> Ready:
        while not (messages := self.receive()):
            pass
        last = messages[-1]
        if isinstance(last, Failed):
            raise last.as_error()
        ready, self._early = messages[0], tuple(messages[1:])
        assert isinstance(ready, Ready)
        return ready

    @abstractmethod
    def stop(self, *, patient: bool) -> None:
        """End the loop and free all it holds. Only if `patient` may it finish what it's doing."""

    @abstractmethod
    def _fate(self) -> str | None:
        """How the loop ended, or None while it runs."""


class ThreadHost(Host):
    def __init__(self, setup: Setup) -> None:
        from graftwork.assembly.startup import serve

        self.link, loop_end = local_links()
        self._thread = threading.Thread(
            target=serve, args=(setup, loop_end), name="graftwork-loop", daemon=True
        )
        self._thread.start()

    def stop(self, *, patient: bool) -> None:
        self.link.send(Stop())
        self._thread.join(STOP_SECONDS if patient else POLL_SECONDS)

    def _fate(self) -> str | None:
        return None if self._thread.is_alive() else "has ended"


class ProcessHost(Host):
    """An engine's child, or with a `dp_rank` and a `directory` to create, a dispatcher's."""

    link: SocketLink[ToLoop, FromLoop]

    def __init__(
        self, setup: Setup, directory: Path | None = None, dp_rank: int | None = None
    ) -> None:
        options = _encode_options(setup)
        with ExitStack() as resources:
            self.directory = directory = directory or private_directory()
            directory.mkdir(exist_ok=True)
            resources.callback(shutil.rmtree, directory, ignore_errors=True)
            (directory / "options").write_bytes(options)
            self.link = frontend_link(directory, OWNER)
            resources.callback(self.link.close)
            self._process = resources.enter_context(_spawn(str(directory), dp_rank))
            resources.callback(self._process.kill)
            if dp_rank is None and len(setup.get(ReplicaOptions).device_indices) > 1:
                resources.callback(_kill_group, self._process.pid)
            self._resources = resources.pop_all()

    def stop(self, *, patient: bool) -> None:
        with self._resources, suppress(subprocess.TimeoutExpired):
            if patient:
                self.link.send(Stop())
                self._process.wait(STOP_SECONDS)

    def _fate(self) -> str | None:
        status = self._process.poll()
        if status is None:
            return None
        if status == -9:
            return "was killed (signal 9), perhaps for lack of memory"
        return f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"


class GuestHost(Host):
    """A seat at another engine's loop. The `ticket` for it is a file, which can be used once."""

    def __init__(self, ticket: Path) -> None:
        try:
            self.seat = int(ticket.name.removeprefix("ticket"))
            self.options: dict[str, Any] = msgspec.msgpack.decode(
                ticket.with_name("options").read_bytes()
            )
            ticket.unlink()
        except (ValueError, OSError):
            raise ConfigurationError(
                "That ticket has been used, or is no longer valid. Get one from Engine.share()."
            ) from None
        self.directory = ticket.parent
        self._has_left = False
        self._address = loop_address(ticket.parent, self.seat)
        self.link = frontend_link(ticket.parent, self.seat)

    @staticmethod
    def ticket(directory: Path, seat: int) -> Path:
        return directory / f"ticket{seat}"

    def stop(self, *, patient: bool) -> None:
        """Gives up the seat, and leaves the loop running."""
        if self._has_left:
            return
        self._has_left = True
        self.link.send(Stop())
        deadline = time.monotonic() + (STOP_SECONDS if patient else POLL_SECONDS)
        while not self._fate() and time.monotonic() < deadline:
            time.sleep(0.01)
        self.link.close()

    def _fate(self) -> str | None:
        # However the loop or its owner ends, whichever outlives the other removes the directory.
        return None if self._address.exists() else "has ended, or is no longer shared"


def _kill_group(leader: int) -> None:
    """Replicas and ranks leave when their parent does, but one that hangs could not."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _spawn(directory: str, dp_rank: int | None) -> subprocess.Popen[bytes]:
    rank = [] if dp_rank is None else [str(dp_rank)]
    search_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "graftwork.worker", directory, *rank],
        stdin=subprocess.PIPE,
        env={**os.environ, "PYTHONPATH": search_path},
        start_new_session=not rank,  # Keeps the terminal's Ctrl-C away from it and its replicas.
    )


def _encode_options(setup: Setup) -> bytes:
    plugins = [_importable_name(plugin) for plugin in setup.given.get("plugins", ())]
    try:
        return msgspec.msgpack.encode({**setup.given, "plugins": plugins}, enc_hook=os.fspath)
    except (TypeError, ValueError, OverflowError) as error:
        raise ConfigurationError(
            f"An option can't be sent to a child process ({error}). Set in_process=True."
        ) from None


def _importable_name(plugin: object) -> str:
    name = plugin.__name__ if isinstance(plugin, ModuleType) else plugin
    if not isinstance(name, str) or name == "__main__":
        raise ConfigurationError(
            f"A child process can't import the plugin {plugin!r}. "
            "Put it in a module of its own, or set in_process=True."
        )
    return name
