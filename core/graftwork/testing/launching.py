"""The suites for rank launchers."""

import select
import socket
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from graftwork.api import EngineError, Launcher, LauncherContext, Node, NodeLink
from graftwork.testing.base import Contract, wait_until

_SIZE = 3
# Signs in, and then lives until its file is removed or its input closes.
_RANK = """
import os, select, sys
path = os.path.join(*sys.argv[1:])
with open(path, "w") as file:
    file.write(str(os.getpid()))
while os.path.exists(path) and not select.select([0], [], [], 0.01)[0]:
    pass
sys.exit(1)
"""


class LauncherContract(Contract):
    kind = "launcher"

    def launcher(self, directory: Path, rank: int = 0) -> Launcher:
        """That of one rank."""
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
            launcher.start([sys.executable, "-c", _RANK, str(tmp_path)], range(1, _SIZE))
            wait_until(lambda: all((tmp_path / str(rank)).exists() for rank in range(1, _SIZE)))
            assert launcher.lost() is None
            (tmp_path / "2").unlink()
            wait_until(lambda: "2" in (launcher.lost() or ""))
            launcher.close()

    def test_no_rank_outlives_close(self, tmp_path: Path) -> None:
        files = [tmp_path / str(rank) for rank in range(1, _SIZE)]
        with closing(self.launcher(tmp_path)) as launcher:
            launcher.start([sys.executable, "-c", _RANK, str(tmp_path)], range(1, _SIZE))
            wait_until(lambda: all(file.exists() and file.read_text() for file in files))
        for file in files:
            with suppress(psutil.NoSuchProcess):
                assert psutil.Process(int(file.read_text())).status() == psutil.STATUS_ZOMBIE


class NodeLauncherContract(Contract):
    """For a `LauncherProvider`, whose `options` must let three nodes meet on this machine."""

    kind = "launcher"

    def node(self, directory: Path, rank: int, timeout: float = 30) -> Launcher:
        (directory / str(rank)).mkdir(exist_ok=True)
        context = LauncherContext(
            rank=None,
            size=2 * _SIZE,
            directory=directory / str(rank),
            node=Node(rank=rank, count=_SIZE),
            timeout=timeout,
        )
        launcher: Launcher = self.build(context)
        return launcher

    @contextmanager
    def _linked(self, directory: Path, how: str) -> Iterator[list[NodeLink]]:
        with ThreadPoolExecutor(_SIZE) as pool, ExitStack() as cleanup:
            links = pool.map(lambda rank: getattr(self.node(directory, rank), how)(), range(_SIZE))
            yield [cleanup.enter_context(closing(link)) for link in links]

    @pytest.fixture(params=["link_nodes", "link_replicas"])
    def links(self, tmp_path: Path, request: pytest.FixtureRequest) -> Iterator[list[NodeLink]]:
        with self._linked(tmp_path, "link_nodes") as first:
            if request.param == "link_nodes":
                yield first
                return
            with self._linked(tmp_path, request.param) as second:
                yield second

    def test_messages_pass_in_order_between_node_0_and_the_others(
        self, links: list[NodeLink]
    ) -> None:
        assert links[0].receive(0) is None
        for rank in range(1, _SIZE):
            messages = [b"", b"for %d" % rank, bytes(range(256)) * 2**16]
            for message in messages:
                links[0].send(rank, message)
            assert [links[rank].receive(30) for _ in messages] == [(0, one) for one in messages]
            assert not select.select([links[0]], [], [], 0)[0]
            links[rank].send(0, b"answer")
            assert select.select([links[0]], [], [], 30)[0]
            assert links[0].receive(30) == (rank, b"answer")

    @pytest.mark.parametrize(("leaver", "other"), [(0, 1), (2, 0)])
    def test_a_node_that_ends_is_named_after_its_last_message(
        self, links: list[NodeLink], leaver: int, other: int
    ) -> None:
        links[leaver].send(other, b"last")
        links[leaver].close()
        assert links[other].receive(30) == (leaver, b"last")
        node, loss = links[other].receive(30) or (None, None)
        assert node == leaver
        assert isinstance(loss, EngineError)
        assert f"node {leaver}" in str(loss).lower()
        links[other].send(leaver, b"to no one")

    @pytest.mark.parametrize("rank", [0, 1])
    def test_a_node_waits_no_longer_than_its_timeout(self, tmp_path: Path, rank: int) -> None:
        with pytest.raises(EngineError, match="dist_timeout"):
            self.node(tmp_path, rank, timeout=0.1).link_nodes()

    @pytest.mark.usefixtures("links")
    @pytest.mark.parametrize("links", ["link_nodes"], indirect=True)
    def test_the_nodes_share_a_store(self, tmp_path: Path) -> None:
        contexts = (self.node(tmp_path, rank).context for rank in range(_SIZE))
        ranks = [self.build(replace(one, rank=2 * one.node.rank)) for one in contexts]
        first, *others = (rank.rendezvous() for rank in ranks)
        others[-1].store.set("key", "value")
        assert [one.store.get("key") for one in (first, *others)] == [b"value"] * _SIZE
        assert [one.store.add("count", 2) for one in (first, *others)] == [2, 4, 6]
        for one in (first, *others):
            assert one.address not in ("", "0.0.0.0", "::")
            assert one.key == first.key

    def test_a_node_starts_its_own_ranks(self, tmp_path: Path) -> None:
        (signed_in := tmp_path / "ranks").mkdir()
        with closing(self.node(tmp_path, 1)) as launcher:
            launcher.start([sys.executable, "-c", _RANK, str(signed_in)], [2, 3])
            wait_until(lambda: {path.name for path in signed_in.iterdir()} == {"2", "3"})
            assert launcher.lost() is None
