"""Lends the device's memory to a trainer, and keeps requests off what is gone."""

import gc
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import get_args

from torch import Tensor, UntypedStorage

from graftwork.api import RequestError
from graftwork.registry.settings import RolloutOptions
from graftwork.runner.warmup import Warmup
from graftwork.runner.weights import listing
from graftwork.scheduler import Scheduler
from graftwork.transport.commands import MemoryTag, ReleaseMemory, ResumeMemory

_ALL: frozenset[MemoryTag] = frozenset(get_args(MemoryTag))
BUSY = (
    "Memory can't be released while requests run or wait. Let them finish, or call "
    "pause_generation first."
)


class _Region:
    """Tensors whose storage is freed in place, so that every view of it comes back with it."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        storages = {t.untyped_storage().data_ptr(): t.untyped_storage() for t in tensors}
        on_device = filter(UntypedStorage.resizable, storages.values())  # Others are offloaded.
        self._sizes = [(storage, storage.nbytes()) for storage in on_device]
        self.resident = True

    def free(self) -> None:
        self.resident = False
        for storage, _ in self._sizes:
            storage.resize_(0)

    def allocate(self, least: Callable[[Sequence[int]], list[int]]) -> None:
        """On all the ranks, or on none."""
        problem = None
        try:
            for storage, size in self._sizes:
                storage.resize_(size)
        except RuntimeError as error:
            problem = str(error)
        if least([int(problem is None)]) == [0]:
            problem = problem or "Another rank has too little."
        if problem is not None:
            self.free()
            raise RequestError(
                f"The memory can't be taken back. Free some, and resume again. {problem}"
            )
        self.resident = True


class Memory:
    def __init__(self, options: RolloutOptions, scheduler: Scheduler, warmup: Warmup) -> None:
        self._options = options
        self._scheduler = scheduler
        self._warmup = warmup
        self._runner = runner = warmup.runner
        self._tensors = runner.model.context.weights
        self._adapters = adapters = runner.adapters.backend if runner.adapters else None
        self.weights = _Region([*self._tensors.values(), *(adapters.buffers if adapters else ())])
        pools = [t for kv in runner.attention.kv for t in (kv.keys, kv.values)]
        pools += runner.drafter.pools if runner.drafter else []
        self._kv = _Region(pools + (runner.states.pools if runner.states else []))
        self._recorded = True
        self._backup: dict[str, Tensor] = {}
        self._unwritten: set[str] = set()
        self.watchers: list[Callable[[Collection[str]], None]] = []
        """Each is told which weights have been replaced."""

    def release(self, command: ReleaseMemory) -> None:
        tags = self._tags(command)
        if not self._scheduler.at_rest:
            raise RequestError(BUSY)
        self._scheduler.retract_all()
        frees_weights = "weights" in tags and self.weights.resident
        if frees_weights and self._options.enable_weights_cpu_backup:
            self._backup = {name: t.to("cpu", copy=True) for name, t in self._tensors.items()}
        self._runner.platform.synchronize()
        # Recordings hold addresses, and what is freed comes back at others.
        self._runner.replayer.stop()
        self._recorded = False
        self._forget_images()
        if frees_weights:
            self.weights.free()
            self._unwritten |= self._tensors.keys() - self._backup.keys()
        if "kv_cache" in tags:
            self._scheduler.forget_kv()
            self._kv.free()
        self._guard()
        _collect_frozen_garbage()
        self._runner.platform.trim_memory()

    def resume(self, command: ResumeMemory) -> None:
        tags, least = self._tags(command), self._runner.model.context.least
        try:
            if "weights" in tags and not self.weights.resident:
                self.weights.allocate(least)
                for name, tensor in self._backup.items():
                    self._tensors[name].copy_(tensor)
                self._backup = {}
                self._runner.platform.settle_weights(self._tensors.values())
                if self._adapters:
                    self._adapters.restore()
            if "kv_cache" in tags and not self._kv.resident:
                self._kv.allocate(least)
                self._runner.attention.clear_blank_pages()
        finally:
            self._guard()
        if self.weights.resident and self._kv.resident and not self._recorded:
            self._scheduler.retract_all()  # Recording takes over a row.
            self._warmup.record(show_progress=False)
            self._recorded = True
        self._runner.platform.synchronize()

    def write(self, names: Iterable[str], tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Replace these weights. If that breaks off, nothing is served until they are written."""
        names = set(names)
        self._unwritten |= names
        self._forget_images()
        try:
            for name, tensor in tensors:
                self._tensors[name].copy_(tensor)
            self._runner.platform.synchronize()
            self._unwritten -= names
        finally:
            self._guard()
            for watcher in self.watchers:  # After a failure too, as other ranks may wait for one.
                watcher(names)

    def _forget_images(self) -> None:
        if self._runner.images:
            self._runner.images.forget()

    def _tags(self, command: ReleaseMemory | ResumeMemory) -> frozenset[MemoryTag]:
        if not self._options.enable_memory_saver:
            raise RequestError("Releasing and resuming memory needs enable_memory_saver.")
        return command.tags or _ALL

    def _guard(self) -> None:
        gate, regions = self._scheduler.gate, {"weights": self.weights, "kv_cache": self._kv}
        if released := [tag for tag, region in regions.items() if not region.resident]:
            gate.close(
                "memory",
                f"The memory for {' and '.join(released)} is released. "
                "Call resume_memory_occupation.",
            )
        elif self._unwritten:
            gate.close(
                "memory",
                f"Some weights hold no values.{listing('Missing', sorted(self._unwritten))} "
                "Update the weights, or release them with enable_weights_cpu_backup next time.",
            )
        else:
            gate.open("memory")


def _collect_frozen_garbage() -> None:
    """A dropped recording may be in a cycle from before the heap was frozen."""
    if gc.get_freeze_count():
        gc.unfreeze()
        gc.collect()
        gc.freeze()
