"""The ranks' process groups. They leave torch's default group alone."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from graftwork.api import Platform, Ranks, Rendezvous

_distributed: Any = torch.distributed  # What it has depends on how torch was built.

_NO_TIMEOUT = timedelta(days=3650)
"""Ranks idle in a collective. The launcher notices one that ends, the watchdog one that hangs."""


def host_group(rendezvous: Rendezvous, rank: int, size: int) -> Any:
    gloo = _distributed.ProcessGroupGloo
    # Left alone, it would listen on whatever address the machine's name has.
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=rendezvous.address)]
    options._timeout = _NO_TIMEOUT
    return gloo(_distributed.PrefixStore("host", rendezvous.store), rank, size, options)


class Collectives(Ranks):
    """Ranks that share a device go through the host, since a device's own backend can't."""

    def __init__(self, platform: Platform, rendezvous: Rendezvous, host: Any) -> None:
        self.rank, self.size = host.rank(), host.size()
        self._host = self._group = host
        self._where = torch.device("cpu")
        context = platform.context
        is_shared = context.all_device_indices.count(context.device_index) > 1
        if platform.collectives == "gloo" or is_shared:
            platform.recorder = None  # A recording can't hold the host's work.
            return
        store = _distributed.PrefixStore("device", rendezvous.store)
        self._group = platform.process_group(store, self.rank, self.size)
        self._where = platform.device

    def all_reduce(self, tensor: Tensor) -> None:
        staged = tensor.to(self._where)
        self._group.allreduce([staged]).wait()
        if staged is not tensor:
            tensor.copy_(staged)

    def all_gather(self, tensor: Tensor) -> Sequence[Tensor]:
        return [part.to(tensor.device) for part in gather(self._group, tensor.to(self._where))]

    def broadcast(self, tensor: Tensor) -> None:
        """From the leader."""
        staged = tensor.to(self._where)
        self._group.broadcast(staged, 0).wait()
        if staged is not tensor and self.rank:
            tensor.copy_(staged)

    def least(self, values: Sequence[int]) -> list[int]:
        least: list[int] = torch.stack(gather(self._host, torch.tensor(values))).amin(0).tolist()
        return least

    def close(self) -> None:
        if self._group is not self._host:
            self._group.abort()


def gather(group: Any, tensor: Tensor) -> list[Tensor]:
    parts = [torch.empty_like(tensor) for _ in range(group.size())]
    group.allgather([parts], [tensor]).wait()
    return parts
