"""Tells the adapter backend whose each token is, and passes the front end's calls on to it."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from graftwork.api import AdapterSource, LoraBackend
from graftwork.runner.control import Handlers, Pending
from graftwork.scheduler.plan import StepPlan
from graftwork.transport.commands import ListAdapters, LoadAdapter, UnloadAdapter


class AdapterStage:
    def __init__(self, backend: LoraBackend, num_rows: int) -> None:
        self.backend = backend
        self._slots = np.full(num_rows, -1, np.int32)
        """By row."""

    @property
    def handlers(self) -> Handlers:
        """Each answers with the adapters that are then loaded."""
        backend = self.backend

        def pending(is_done: Callable[[], bool]) -> Pending:
            return Pending(lambda: dict(backend.loaded) if is_done() else None)

        return {
            LoadAdapter: lambda c: pending(
                backend.load(AdapterSource(name=c.lora_name, path=c.lora_path, pinned=c.pinned))
            ),
            UnloadAdapter: lambda c: pending(backend.unload(c.lora_name)),
            ListAdapters: lambda _: dict(backend.loaded),
        }

    def admit(self, plan: StepPlan) -> None:
        for admission in plan.admissions:
            self._slots[admission.row] = admission.adapter_slot

    def select(self, rows: Sequence[int] | NDArray[np.intp], size: int) -> bool:
        """The layers will next be given a token for each of `rows`, padded to `size`."""
        slots = np.full(size, -1, np.int32)
        slots[: len(rows)] = self._slots[rows]
        return self.backend.select(slots)

    def deselect(self) -> None:
        """Between steps others may borrow the model's layers, as a draft model does its head."""
        self.select([], 1)
