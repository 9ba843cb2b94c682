"""Process groups over which trainers broadcast weights. They leave torch's default group alone."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor

from graftwork.api import Platform, RequestError
from graftwork.transport.commands import JoinGroup, LeaveGroup

_BACKENDS = {"gloo": "ProcessGroupGloo", "nccl": "ProcessGroupNCCL"}


class TrainerGroups:
    def __init__(self, platform: Platform, timeout: float) -> None:
        self._platform = platform
        self._timeout = timedelta(seconds=timeout)
        self._groups: dict[str, tuple[Any, torch.device]] = {}

    def join(self, command: JoinGroup) -> str:
        name, rank, size = command.group_name, command.rank_offset, command.world_size
        device = torch.device("cpu") if command.backend == "gloo" else self._platform.device
        distributed: Any = torch.distributed  # What it has depends on how torch was built.
        backend = getattr(distributed, _BACKENDS[command.backend], None)
        if name in self._groups:
            raise RequestError(f"The group {name!r} exists. Destroy it first, or use another name.")
        if rank >= size:
            raise RequestError(f"rank_offset must be below world_size, which is {size}.")
        if backend is None or (command.backend != "gloo" and device.type == "cpu"):
            raise RequestError(f"The backend {command.backend} can't run here. Use gloo.")
        try:
            address = command.master_address, command.master_port
            connect = partial(distributed.TCPStore, *address, size, timeout=self._timeout)
            # It may retry for a second period, and waits for ever on a port that stays silent.
            store = _within(2 * self._timeout.total_seconds(), connect)
            # The trainer adds the first prefix, and torch the others when it makes the group.
            for prefix in (name, f"{name}/", f"{device.type}/"):
                store = distributed.PrefixStore(prefix, store)
            self._groups[name] = backend(store, rank, size, self._timeout), device
        except RuntimeError as error:
            raise RequestError(
                f"The group {name!r} can't be joined. Check that the trainer is creating it as "
                f"rank 0, at that address and under that name. {error}"
            ) from None
        return f"Joined the group {name!r} as rank {rank}."

    def leave(self, command: LeaveGroup) -> str:
        group, _ = self._find(command.group_name)
        del self._groups[command.group_name]
        group.shutdown()
        return f"Left the group {command.group_name!r}."

    def receive(self, name: str, wanted: list[tuple[torch.dtype, tuple[int, ...]]]) -> list[Tensor]:
        """One broadcast from rank 0 for each dtype and shape."""
        group, device = self._find(name)
        try:
            # Without room the group must go too, or the next update would get these broadcasts.
            tensors = [torch.empty(shape, dtype=dtype, device=device) for dtype, shape in wanted]
            for tensor in tensors:
                group.broadcast(tensor, 0).wait()
            self._platform.synchronize()
        except RuntimeError as error:
            del self._groups[name]
            group.abort()
            raise RequestError(
                f"The broadcast broke off, and the weights are unchanged. The group {name!r} is "
                f"gone: create it again. {error}"
            ) from None
        return tensors

    def close(self) -> None:
        while self._groups:
            _, (group, _) = self._groups.popitem()
            group.abort()

    def _find(self, name: str) -> tuple[Any, torch.device]:
        if name not in self._groups:
            raise RequestError(f"There is no group {name!r}. Call init_weights_update_group first.")
        return self._groups[name]


def _within(seconds: float, work: Callable[[], Any]) -> Any:
    """What `work` gives. If that takes too long, it is left behind on its thread."""
    outcome: Future[Any] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="graftwork-rendezvous", daemon=True).start()
    try:
        return outcome.result(seconds)
    except TimeoutError:
        raise RuntimeError(f"There was no answer within {seconds:g} s.") from None
