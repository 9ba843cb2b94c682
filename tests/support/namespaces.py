"""Network namespaces that stand for hosts. None has an interface on this machine's own network.

Each belongs to a user namespace, so making it takes no privilege. It has no name, and lasts only as
long as its processes, which are killed on the way out.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest

LINK = "link0"
"""What each of a pair calls its end of their link."""
_ADDRESSES = ("192.0.2.1", "192.0.2.2")  # Reserved for documentation.
_NOBODYS = ("lladdr", "02:00:00:00:00:01", "nud", "permanent")
_HOLD = ["sh", "-c", "echo ready && exec cat"]


class Namespace:
    address = "127.0.0.1"
    """Where its peer reaches it, if it has one."""
    peer = None

    def __init__(self, holder, cleanup):
        self.pid = holder.pid
        self._cleanup = cleanup
        self._identity = _network_of(holder.pid)
        assert self._identity not in (None, _network_of(os.getpid()))
        self._helpers = {holder.pid}
        cleanup.callback(self._kill_all)

    def command(self, *arguments):
        """The command line that runs these inside, without a process in between."""
        enter = ["nsenter", f"--target={self.pid}", "--user", "--net", "--preserve-credentials"]
        return [*enter, *map(str, arguments)]

    def run(self, *arguments, timeout=120, **options):
        """The output of a command that must succeed."""
        done = subprocess.run(
            self.command(*arguments), capture_output=True, text=True, timeout=timeout, **options
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def start(self, *arguments, **options):
        process = subprocess.Popen(self.command(*arguments), **options)
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)
        return process

    def client(self, port, timeout=60):
        """For an HTTP server on the loopback inside. Its requests cross over by a Unix socket."""
        path = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))) / "relay"
        script = Path(__file__).with_name("relay.py")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        relay = self.start(sys.executable, "-I", script, path, port, **pipes)
        self._helpers.add(relay.pid)
        assert relay.stdout.readline()
        transport = httpx.HTTPTransport(uds=str(path))
        client = httpx.Client(
            base_url=f"http://127.0.0.1:{port}", transport=transport, timeout=timeout
        )
        return self._cleanup.enter_context(client)

    def processes(self):
        """All that the test has running inside, however they were started."""
        return [one for one in self._inhabitants() if one.pid not in self._helpers]

    def listeners(self, except_pid=None):
        """The address and port of every listening TCP socket."""
        table = self.run("ss", "--no-header", "--listening", "--tcp", "--numeric", "--processes")
        rows = (row for row in table.splitlines() if f"pid={except_pid}," not in row)
        places = (row.split()[3].rpartition(":") for row in rows)
        return {(address.strip("[]"), int(port)) for address, _, port in places}

    def cut(self):
        """Lose all that the pair send each other from now on. Nothing tells them."""
        for one in (self, self.peer):
            one.run("ip", "neighbour", "replace", one.peer.address, "dev", LINK, *_NOBODYS)

    def firewall(self, open_port):
        """Lose all that this sends its peer, unless it is from or to that port."""
        nobody = ["192.0.2.3", "dev", LINK]
        self.run("ip", "neighbour", "replace", *nobody, *_NOBODYS)
        self.run("ip", "route", "add", self.peer.address, "via", *nobody, "table", 100)
        _require(self.command("ip", "rule", "add", "priority", 2, "table", 100))
        for side in ("sport", "dport"):
            rule = ["priority", 1, side, open_port, "table", "main"]
            _require(self.command("ip", "rule", "add", *rule))

    def _inhabitants(self):
        return [one for one in psutil.process_iter() if _network_of(one.pid) == self._identity]

    def _kill_all(self):
        for process in self._inhabitants():
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def loopback_only():
    """A namespace with no interface but `lo`. Skips the test where none can be made."""
    with ExitStack() as cleanup:
        yield _make(["unshare", "--user", "--map-root-user", "--net"], cleanup)


@contextmanager
def joined_pair():
    """Two namespaces, each with `lo` and an `address` on a link that leads only to the other."""
    with loopback_only() as first, ExitStack() as cleanup:
        second = _make(first.command("unshare", "--net"), cleanup)
        veth = ["type", "veth", "peer", "name", LINK, "netns", second.pid]
        _require(first.command("ip", "link", "add", LINK, *veth))
        for namespace, address in zip((first, second), _ADDRESSES, strict=True):
            namespace.address = address
            namespace.run("ip", "address", "add", f"{address}/24", "dev", LINK)
            namespace.run("ip", "link", "set", LINK, "up")
        first.peer, second.peer = second, first
        yield first, second


def _make(unshare, cleanup):
    if missing := [tool for tool in ("unshare", "nsenter", "ip", "ss") if not shutil.which(tool)]:
        pytest.skip(f"Network namespaces need {', '.join(missing)} (util-linux and iproute2).")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    holder = cleanup.enter_context(subprocess.Popen([*unshare, *_HOLD], text=True, **pipes))
    if not holder.stdout.readline():
        pytest.skip(f"This system allows no network namespace: {holder.stderr.read().strip()}")
    namespace = Namespace(holder, cleanup)
    _require(namespace.command("ip", "link", "set", "lo", "up"))
    return namespace


def _require(command):
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"This system can't set up a network namespace: {done.stderr.strip()}")


def _network_of(pid):
    """None for a process that has ended, or is someone else's."""
    try:
        return os.readlink(f"/proc/{pid}/ns/net")
    except OSError:
        return None
