"""The ranks' process groups. They leave torch's default group alone."""

import hmac
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import msgspec
import torch
from torch import Tensor

from graftwork.api import EngineError, Platform, Ranks, Rendezvous

_distributed: Any = torch.distributed  # What it has depends on how torch was built.

_NO_TIMEOUT = timedelta(days=3650)
"""Ranks idle in a collective. The launcher notices one that ends, the watchdog one that hangs."""
SIGNATURE_BYTES = 32


def signature(key: bytes, *about: object) -> bytes:
    return hmac.digest(key, msgspec.msgpack.encode(about), "sha256")


def section(rendezvous: Rendezvous, name: str) -> Rendezvous:
    """One with a store and a key of its own. Keep the whole, as torch doesn't keep its store."""
    return Rendezvous(
        store=_distributed.PrefixStore(name, rendezvous.store),
        address=rendezvous.address,
        key=rendezvous.key and signature(rendezvous.key, name),
    )


def host_group(rendezvous: Rendezvous, rank: int, size: int, name: str = "host") -> Any:
    gloo = _distributed.ProcessGroupGloo
    # Left alone, it would listen on whatever address the machine's name has.
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=rendezvous.address)]
    options._timeout = _NO_TIMEOUT
    own = section(rendezvous, name)
    group = gloo(own.store, rank, size, options)
    if own.key:
        _check_peers(group, own.key)
    return group


def _check_peers(group: Any, key: bytes) -> None:
    """Gloo takes the first caller that claims a rank's place. So each connection gets a proof."""
    rank, peers = group.rank(), range(group.size())
    ours = torch.tensor([list(signature(key, rank, peer)) for peer in peers], dtype=torch.uint8)
    theirs = torch.empty_like(ours)
    group.alltoall_base(theirs, ours, [], []).wait()
    for peer in peers:
        if not hmac.compare_digest(bytes(theirs[peer].tolist()), signature(key, peer, rank)):
            raise EngineError(
                "Something that lacks this engine's key has connected in a rank's place. "
                "Close the nodes' network to everything else, and start them again."
            )


def device_group(
    platform: Platform, rendezvous: Rendezvous, rank: int, size: int, name: str
) -> Any:
    return platform.process_group(section(rendezvous, name).store, rank, size)


class Collectives(Ranks):
    """`where` is the device on which the group takes its tensors."""

    def __init__(self, group: Any, where: torch.device) -> None:
        self.rank, self.size = group.rank(), group.size()
        self._group = group
        self._where = where

    def all_reduce(self, tensor: Tensor) -> None:
        staged = tensor.to(self._where)
        self._group.allreduce([staged]).wait()
        if staged is not tensor:
            tensor.copy_(staged)

    def all_gather(self, tensor: Tensor) -> Sequence[Tensor]:
        return [part.to(tensor.device) for part in gather(self._group, tensor.to(self._where))]

    def all_to_all(self, tensor: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        staged = tensor.to(self._where)
        result = staged.new_empty(sum(received), *staged.shape[1:])
        self._group.alltoall_base(result, staged, list(received), list(sent)).wait()
        return result.to(tensor.device)

    def broadcast(self, tensor: Tensor) -> None:
        """From the first rank."""
        staged = tensor.to(self._where)
        self._group.broadcast(staged, 0).wait()
        if staged is not tensor and self.rank:
            tensor.copy_(staged)


class OrderedCollectives(Collectives):
    """A backend's own sum takes the ranks in an order that depends on an element's place."""

    def all_reduce(self, tensor: Tensor) -> None:
        first, *others = gather(self._group, tensor.to(self._where))
        tensor.copy_(sum(others, first.float()))


class Outbox:
    """Sends to one rank, and waits for it only once `limit` later tensors are on their way."""

    def __init__(self, group: Any, rank: int, limit: int) -> None:
        self._group = group
        self._rank = rank
        self._limit = limit
        self._sending = deque[tuple[Any, Tensor]]()

    def send(self, tensor: Tensor) -> None:
        """It keeps the tensor, which must not change."""
        self._sending.append((self._group.send([tensor], self._rank, 0), tensor))
        if len(self._sending) > self._limit:
            self._sending.popleft()[0].wait()


class Wire:
    """Carries tensors from rank 0 of a pair to rank 1.

    A device runs a group's sends and receives in one queue, where two ranks that both send first
    would wait for ever. So each direction between two ranks has a group of its own.
    """

    def __init__(self, pair: Any, where: torch.device, depth: int) -> None:
        self._pair = pair
        self._where = where
        self._outbox = Outbox(pair, 1, depth)
        # A backend may connect on first use, and hold up the host until both ends do.
        greet = self.receive if pair.rank() else self.send
        greet(torch.zeros(1, device=where))

    def send(self, tensor: Tensor) -> None:
        self._outbox.send(tensor.to(self._where, copy=True))

    def receive(self, into: Tensor) -> None:
        is_there = into.device == self._where
        staged = into if is_there else torch.empty_like(into, device=self._where)
        self._pair.recv([staged], 0, 0).wait()
        if not is_there:
            into.copy_(staged)


def gather(group: Any, tensor: Tensor) -> list[Tensor]:
    parts = [torch.empty_like(tensor) for _ in range(group.size())]
    group.allgather([parts], [tensor]).wait()
    return parts
