"""One device, driven through a stream of its own, by a module shaped like `torch.cuda`."""

import gc
import logging
import os
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from importlib import import_module
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from graftwork.api import (
    ConfigurationError,
    Download,
    Platform,
    PlatformContext,
    PlatformDefaults,
    SideWork,
)
from graftwork_hardware_accelerator.graphs import GraphApi, GraphRecorder
from graftwork_hardware_accelerator.options import GraphOptions
from graftwork_hardware_host import limits

logger = logging.getLogger("graftwork")

_GIB = 2**30
# For graph executables, kernels that load later, and libraries' workspaces.
_DRIVER_RESERVE = _GIB


class AcceleratorPlatform(Platform):
    """A vendor's subclass states its facts, and overrides the few calls in which it differs."""

    device_type: ClassVar[str]
    visibility: ClassVar[str]
    """The environment variable that selects devices."""
    unit: ClassVar[str] = "GPU"
    caches: ClassVar[Mapping[str, str]] = {}
    """Folders of `cache_dir`, by variable, as compilers take them from the environment alone."""
    pins_memory: ClassVar[bool] = True
    """Otherwise uploads and downloads wait for the device."""
    has_run_on_hardware: ClassVar[bool] = False

    def __init__(self, context: PlatformContext) -> None:
        super().__init__(context)
        if root := context.cache_dir:
            os.environ.update({name: str(root / folder) for name, folder in self.caches.items()})
        self.runtime = runtime = self.load_runtime()
        if not runtime.is_available():
            raise ConfigurationError(
                f"torch {torch.__version__} can't start {self.device_type.upper()}. Check that the "
                f"driver supports {self.toolkit()} and that {self.visibility} is right, "
                "or set device=cpu."
            )
        self._check_visible(context.all_device_indices)
        self.device = self.select_device(context.device_index)
        self._num_sharing = context.all_device_indices.count(context.device_index)
        self.properties = runtime.get_device_properties(self.device)
        self._stream = runtime.Stream(self.device)
        self._side: Any = None
        self.defaults = self.choose_defaults(self.total_memory() / _GIB)
        self.recorder = self._make_recorder()
        if not self.has_run_on_hardware:
            logger.warning(
                "This platform has not yet been run on its hardware. "
                "`graftwork doctor --check` tests it on yours."
            )

    def load_runtime(self) -> Any:
        return getattr(torch, self.device_type)

    @abstractmethod
    def toolkit(self) -> str:
        """What the driver must support, for an error message."""

    @abstractmethod
    def has_bfloat16(self) -> bool: ...

    def graph_api(self) -> GraphApi | None:
        """With one, the provider's options must be `GraphOptions`."""
        return None

    def select_device(self, index: int) -> torch.device:
        device = torch.device(self.device_type, index)
        self.runtime.set_device(device)  # For this thread, so that nothing lands on device 0.
        return device

    def on_device(self) -> AbstractContextManager[object]:
        scope: AbstractContextManager[object] = self.runtime.device(self.device)
        return scope

    def total_memory(self) -> int:
        return int(self.properties.total_memory)

    def choose_defaults(self, memory_gib: float) -> PlatformDefaults:
        if memory_gib >= 60:
            return PlatformDefaults(chunked_prefill_size=8192, max_running_requests=1024)
        return PlatformDefaults(chunked_prefill_size=4096 if memory_gib >= 30 else 2048)

    def empty_cache(self) -> None:
        self.runtime.empty_cache()

    def held_and_peak(self) -> tuple[int, int]:
        """The bytes that this process has now, and the most since the peak was reset."""
        return self.runtime.memory_reserved(), self.runtime.max_memory_reserved()

    @contextmanager
    def activate(self) -> Iterator[None]:
        try:
            with self.on_device(), self.runtime.stream(self._stream):
                yield
                self.synchronize()
        finally:
            self.trim_memory()

    def trim_memory(self) -> None:
        gc.collect()
        self.empty_cache()
        if isinstance(self.recorder, GraphRecorder):
            self.recorder.renew_pool()

    def choose_dtype(self, stored: torch.dtype | None) -> torch.dtype:
        return torch.bfloat16 if self.has_bfloat16() and stored != torch.float16 else torch.float16

    def kv_budget(self, rehearse: Callable[[], None]) -> int:
        self.empty_cache()
        self.runtime.reset_peak_memory_stats()
        rehearse()
        self.synchronize()
        self.empty_cache()
        held, peak = self.held_and_peak()
        activations = peak - held
        free, total = map(int, self.runtime.mem_get_info())
        fraction = self.context.memory_fraction
        if fraction is None:
            # Graphs keep their activations in a pool apart, so those are needed twice.
            return free // self._num_sharing - 2 * activations - _DRIVER_RESERVE
        wanted = int(total * fraction) // self._num_sharing - held
        room = free - activations - _DRIVER_RESERVE
        if wanted > room:
            raise ConfigurationError(
                f"mem_fraction_static={fraction} asks for {wanted / _GIB:.1f} GiB of KV, but "
                f"{room / _GIB:.1f} GiB is free beside the weights and a step's activations. "
                "Lower it, or leave it unset."
            )
        return wanted

    def allocate_pinned(self, size: int) -> NDArray[Any]:
        limits.require_memory(size)
        try:
            return self.pin(size)
        except (OSError, RuntimeError) as error:
            raise ConfigurationError(f"it can't be pinned ({error})") from error

    def pin(self, size: int) -> NDArray[Any]:
        return torch.empty(size, dtype=torch.uint8, pin_memory=self.pins_memory).numpy()

    def launch_beside(self, work: Callable[[], None]) -> SideWork:
        if self._side is None:
            self._side = self.runtime.Stream(self.device)
        with self.runtime.stream(self._side):
            work()
        return _SideEvent(self._side.record_event(), self._stream)

    def upload(self, array: NDArray[Any], into: torch.Tensor | None = None) -> torch.Tensor:
        # torch's allocator reuses pinned memory only once the copy from it has run.
        pinned = self.pins_memory
        staged = torch.empty(array.shape, dtype=_torch_dtype(array.dtype), pin_memory=pinned)
        staged.numpy()[...] = array
        if into is None:
            return staged.to(self.device, non_blocking=pinned)
        return into.copy_(staged, non_blocking=pinned)

    def download(self, tensor: torch.Tensor) -> Download:
        staged = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=self.pins_memory)
        staged.copy_(tensor, non_blocking=self.pins_memory)
        return _PinnedDownload(staged, self._stream.record_event())

    def synchronize(self) -> None:
        self._stream.synchronize()
        if self._side is not None:
            self._side.synchronize()

    def _check_visible(self, indices: Sequence[int]) -> None:
        needed, visible, unit = max(indices) + 1, self.runtime.device_count(), self.unit
        if needed > visible:
            raise ConfigurationError(
                f"The engine would use {unit} {', '.join(map(str, sorted(set(indices))))}, which "
                f"takes {needed} visible {unit}s, and this process sees {visible}. Lower dp_size, "
                f"tp_size, base_gpu_id or gpu_id_step, or widen {self.visibility}."
            )

    def _make_recorder(self) -> GraphRecorder | None:
        if not (api := self.graph_api()):
            return None
        options: GraphOptions = self.context.options
        decode = options.decode_sizes(self.defaults.max_running_requests, api.scarce)
        mixed = options.mixed_sizes(api.scarce)
        return GraphRecorder(api, decode, mixed) if decode or mixed else None


class _SideEvent(SideWork):
    def __init__(self, done: Any, main: Any) -> None:
        self._done = done
        self._main = main

    def is_done(self) -> bool:
        return bool(self._done.query())

    def join(self) -> None:
        self._main.wait_event(self._done)


class _PinnedDownload(Download):
    def __init__(self, staged: torch.Tensor, done: Any) -> None:
        self._staged = staged
        self._done = done

    def wait(self) -> NDArray[Any]:
        self._done.synchronize()
        return self._staged.numpy()


def import_vendor_module(name: str) -> Any:
    """Vendors' packages load the driver's libraries on import, and fail in many ways."""
    try:
        return import_module(name)
    except Exception as error:
        raise ConfigurationError(
            f"{name} can't be imported: {error}. Check that it matches this torch and the "
            "vendor's toolkit, and that the toolkit's environment is set up."
        ) from error


@cache
def _torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype
