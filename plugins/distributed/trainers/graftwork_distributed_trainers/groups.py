"""Process groups that stand beside torch's default one, and leave it alone."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from functools import partial
from typing import Any

import torch

from graftwork.api import RequestError, SentTensor, TrainerGroup, TrainerGroupContext

_distributed: Any = torch.distributed  # What it has depends on how torch was built.


class _Broadcasts(TrainerGroup):
    def __init__(self, context: TrainerGroupContext, backend: Any, device: torch.device) -> None:
        super().__init__(context)
        self._device = device
        name, timeout = context.name, timedelta(seconds=context.timeout)
        try:
            address = context.host, context.port
            connect = partial(_distributed.TCPStore, *address, context.size, timeout=timeout)
            # It may retry for a second period, and waits for ever on a port that stays silent.
            store = _within(2 * context.timeout, connect)
            # The trainer adds the first prefix, and torch the others when it makes the group.
            for prefix in (name, f"{name}/", f"{device.type}/"):
                store = _distributed.PrefixStore(prefix, store)
            self._group = backend(store, context.rank, context.size, timeout)
        except RuntimeError as error:
            raise RequestError(
                f"The group {name!r} can't be joined. Check that the trainer is creating it as "
                f"rank 0, at that address and under that name. {error}"
            ) from None

    def receive(self, bucket: Sequence[SentTensor]) -> list[torch.Tensor]:
        tensors = [torch.empty(one.shape, dtype=one.dtype, device=self._device) for one in bucket]
        for tensor in tensors:
            self._group.broadcast(tensor, 0).wait()
        return tensors

    def close(self) -> None:
        self._group.shutdown()

    def abort(self) -> None:
        self._group.abort()


class GlooGroup(_Broadcasts):
    def __init__(self, context: TrainerGroupContext) -> None:
        super().__init__(context, _distributed.ProcessGroupGloo, torch.device("cpu"))


class NcclGroup(_Broadcasts):
    def __init__(self, context: TrainerGroupContext) -> None:
        backend, device = getattr(_distributed, "ProcessGroupNCCL", None), context.platform.device
        if backend is None or device.type == "cpu":
            raise RequestError("The backend nccl can't run here. Use gloo.")
        super().__init__(context, backend, device)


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
