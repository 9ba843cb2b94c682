"""The suite for rank launchers."""

import socket
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from graftwork.api import Launcher, LauncherContext
from graftwork.testing.base import Contract

_SIZE = 3
# Signs in, and then lives until its file is removed or its input closes.
_RANK = """
import os, select, sys
path = os.path.join(*sys.argv[1:])
open(path, "w").close()
while os.path.exists(path) and not select.select([0], [], [], 0.01)[0]:
    pass
sys.exit(1)
"""


class LauncherContract(Contract):
    kind = "launcher"

    def launcher(self, directory: Path, rank: int = 0) -> Launcher:
        launcher: Launcher = self.build(LauncherContext(rank=rank, size=_SIZE, directory=directory))
        return launcher

    def test_the_ranks_share_a_store_and_have_addresses_to_listen_on(self, tmp_path: Path) -> None:
        first, *others = (self.launcher(tmp_path, rank).rendezvous() for rank in range(_SIZE))
        first.store.set("key", "value")
        assert [other.store.get("key") for other in others] == [b"value"] * len(others)
        assert first.address not in ("", "0.0.0.0", "::")
        socket.create_server((first.address, 0)).close()

    def test_a_rank_that_ends_is_named(self, tmp_path: Path) -> None:
        with closing(self.launcher(tmp_path)) as launcher:
            launcher.start([sys.executable, "-c", _RANK, str(tmp_path)])
            _wait_until(lambda: all((tmp_path / str(rank)).exists() for rank in range(1, _SIZE)))
            assert launcher.lost() is None
            (tmp_path / "2").unlink()
            _wait_until(lambda: "2" in (launcher.lost() or ""))
            launcher.close()


def _wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
