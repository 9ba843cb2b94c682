"""Starts and ends the replicas. The rest of the package doesn't know on which node one is."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from graftwork.api import EngineError
from graftwork.frontend.hosts import POLL_SECONDS, ProcessHost
from graftwork.registry import Setup
from graftwork.registry.nodes import build_launcher, locate, nodes_of
from graftwork.registry.settings import ReplicaOptions
from graftwork.replicas.post import Post
from graftwork.transport.messages import Failed, FromLoop, Ready, Stop, ToLoop
from graftwork.transport.sockets import wait_for_any
from graftwork.transport.switchboard import Switchboard

logger = logging.getLogger("graftwork")


class _ThisNode:
    """A child for each replica that has ranks here, and the post to and from other nodes."""

    def __init__(self, setup: Setup, front: Switchboard, directory: Path, received: Any) -> None:
        size, node = setup.get(ReplicaOptions).num_replicas, locate(setup)
        self._front = front
        self.hosts: dict[int, ProcessHost] = {}
        self.post: Post | None = None
        with ExitStack() as resources:
            if node.count > 1:  # It closes last, as the other nodes end their ranks then.
                link = build_launcher(setup, directory).link_replicas()
                self.post = Post(resources.enter_context(closing(link)), received)
            # A process may take seconds to give its device back, and nothing should wait for that.
            self._stoppers = resources.enter_context(ThreadPoolExecutor(size))
            resources.callback(self.stop_all)
            for rank in range(size):
                if node.rank in nodes_of(setup, rank):
                    self.hosts[rank] = ProcessHost(setup, directory / str(rank), rank)
            self.close = resources.pop_all().close

    def receive(self) -> Iterator[tuple[int, FromLoop]]:
        """What the children have sent, after a wait for them, the post or the front."""
        links = (host.link for host in self.hosts.values())
        posts = [self.post.link.fileno()] if self.post else []
        wait_for_any([*self._front.links, *links, *posts], POLL_SECONDS)
        for rank, host in tuple(self.hosts.items()):
            try:
                messages = host.receive(0) if rank in self.hosts else []
            except EngineError as error:
                messages = [Failed(str(error), misconfigured=False)]
            for message in messages:
                if isinstance(message, Failed):
                    self.stop(rank)
                yield rank, message

    def stop(self, rank: int, *, patient: bool = False) -> None:
        if host := self.hosts.pop(rank, None):
            self._stoppers.submit(host.stop, patient=patient)

    def stop_all(self) -> None:
        for rank in tuple(self.hosts):
            self.stop(rank)


class Replicas:
    """All of them, as node 0 sees them. Starts them without waiting."""

    def __init__(self, setup: Setup, front: Switchboard, directory: Path) -> None:
        size = setup.get(ReplicaOptions).num_replicas
        self.live = {rank: nodes_of(setup, rank) for rank in range(size)}
        """Each with its nodes."""
        self._here = _ThisNode(setup, front, directory, FromLoop)
        self._post = self._here.post

    def wait_until_ready(self) -> Ready:
        """What holds for every replica. Raises as soon as any fails, while others may load."""
        ready: dict[int, Ready] = {}
        while len(ready) < len(self.live):
            for rank, message in self.receive():
                if isinstance(message, Failed):
                    raise message.as_error(f"Replica {rank} can't start. ")
                assert isinstance(message, Ready)
                ready[rank] = message
        # Each measures its own free memory, and a request must fit wherever it goes.
        smallest = min((ready[rank] for rank in self.live), key=lambda one: one.limits.pool_tokens)
        rows = min(one.resolved["max_running_requests"] for one in ready.values())
        return replace(smallest, resolved=smallest.resolved | {"max_running_requests": rows})

    def send(self, rank: int, message: ToLoop) -> None:
        if self._post and (node := self.live[rank][0]):
            self._post.send(node, rank, message)
        else:
            self._here.hosts[rank].link.send(message)

    def receive(self) -> Iterator[tuple[int, FromLoop]]:
        """What live ones have sent, after a moment's wait. However one ends, `Failed` says so."""
        for rank, message in self._here.receive():
            yield from self._from(0, rank, message)
        for node, sender, news in self._post.receive() if self._post else ():
            if sender is not None:
                yield from self._from(node, sender, news)
                continue
            for rank in tuple(self.live):
                if node in self.live.get(rank, ()):
                    yield rank, Failed(str(news), misconfigured=False)

    def kill(self, rank: int, reason: str) -> None:
        self._here.stop(rank)
        for node in self.live.pop(rank):
            if self._post and node:
                self._post.send(node, rank, Failed(reason, misconfigured=False))

    def stop(self) -> None:
        """Lets each finish what it is doing. The parent limits how long that may take."""
        for rank, nodes in tuple(self.live.items()):
            if nodes[0]:
                self.send(rank, Stop())
            else:
                self._here.stop(rank, patient=True)
                del self.live[rank]
        while self.live:
            for rank, message in self.receive():
                if isinstance(message, Failed):
                    del self.live[rank]

    def close(self) -> None:
        self._here.close()

    def _from(self, node: int, rank: int, message: FromLoop) -> Iterator[tuple[int, FromLoop]]:
        if self._post and isinstance(message, Failed):
            message = replace(message, message=f"Node {node}: {message.message}")
        if rank in self.live:
            yield rank, message


def relay(setup: Setup, front: Switchboard, directory: Path) -> None:
    """Stands for the dispatcher on another node, until that node ends."""
    with closing(_ThisNode(setup, front, directory, ToLoop | Failed)) as here:
        assert here.post
        while not front.receive(0):  # Nothing comes but `Stop`.
            for rank, message in here.receive():
                here.post.send(0, rank, message)
            for _, receiver, order in here.post.receive():
                if receiver is None:
                    here.stop_all()
                elif isinstance(order, Failed):
                    logger.error("%s", order.message)
                    here.stop(receiver)
                elif host := here.hosts.get(receiver):
                    host.link.send(order)
