"""One NVIDIA GPU, driven through a stream of its own."""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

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
from graftwork_hardware_cuda.graphs import GraphRecorder
from graftwork_hardware_cuda.host_memory import allocate_mapped, allocate_pinned
from graftwork_hardware_cuda.options import GraphOptions

_GIB = 2**30
# For graph executables, kernels that load later, and libraries' workspaces.
_DRIVER_RESERVE = _GIB
# The compilers take their directories from the environment alone.
_CACHES = {
    "CUDA_CACHE_PATH": "cuda",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    "TRITON_CACHE_DIR": "triton",
}


class CudaPlatform(Platform):
    collectives = "nccl"

    def __init__(self, context: PlatformContext) -> None:
        super().__init__(context)
        if root := context.cache_dir:
            os.environ.update({name: str(root / folder) for name, folder in _CACHES.items()})
        if not torch.cuda.is_available():
            raise ConfigurationError(
                f"torch {torch.__version__} can't start CUDA. Check that the driver supports CUDA "
                f"{torch.version.cuda} and that CUDA_VISIBLE_DEVICES is right, or set device=cpu."
            )
        _check_visible(context.all_device_indices)
        self.device = torch.device("cuda", context.device_index)
        torch.cuda.set_device(self.device)  # For this thread, so that nothing lands on GPU 0.
        self._num_sharing = context.all_device_indices.count(context.device_index)
        self._properties = torch.cuda.get_device_properties(self.device)
        self._stream = torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]
        self._side: torch.cuda.Stream | None = None
        self.defaults = _defaults(self._properties.total_memory / _GIB)
        options: GraphOptions = context.options
        sizes = options.decode_sizes(self.defaults.max_running_requests), options.mixed_sizes()
        self.recorder = GraphRecorder(*sizes) if any(sizes) else None

    @contextmanager
    def activate(self) -> Iterator[None]:
        try:
            with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
                yield
                self.synchronize()
        finally:
            self.trim_memory()

    def trim_memory(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()
        if isinstance(self.recorder, GraphRecorder):
            self.recorder.renew_pool()

    def choose_dtype(self, stored: torch.dtype | None) -> torch.dtype:
        has_bfloat16 = self._properties.major >= 8
        return torch.bfloat16 if has_bfloat16 and stored != torch.float16 else torch.float16

    def kv_budget(self, rehearse: Callable[[], None]) -> int:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        rehearse()
        self.synchronize()
        torch.cuda.empty_cache()
        held = torch.cuda.memory_reserved()
        activations = torch.cuda.max_memory_reserved() - held
        free, total = torch.cuda.mem_get_info()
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

    def allocate_on_host(self, size: int) -> torch.Tensor:
        return allocate_mapped(size, self.device)

    def allocate_pinned(self, size: int) -> NDArray[Any]:
        return allocate_pinned(size)

    def launch_beside(self, work: Callable[[], None]) -> SideWork:
        if self._side is None:
            self._side = torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]
        with torch.cuda.stream(self._side):
            work()
        return _SideEvent(self._side.record_event(), self._stream)

    def upload(self, array: NDArray[Any], into: torch.Tensor | None = None) -> torch.Tensor:
        # torch's allocator reuses pinned memory only once the copy from it has run.
        staged = torch.empty(array.shape, dtype=_torch_dtype(array.dtype), pin_memory=True)
        staged.numpy()[...] = array
        if into is None:
            return staged.to(self.device, non_blocking=True)
        return into.copy_(staged, non_blocking=True)

    def download(self, tensor: torch.Tensor) -> Download:
        staged = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        staged.copy_(tensor, non_blocking=True)
        return _PinnedDownload(staged, self._stream.record_event())

    def synchronize(self) -> None:
        self._stream.synchronize()
        if self._side is not None:
            self._side.synchronize()


class _SideEvent(SideWork):
    def __init__(self, done: torch.cuda.Event, main: torch.cuda.Stream) -> None:
        self._done = done
        self._main = main

    def is_done(self) -> bool:
        return bool(self._done.query())  # type: ignore[no-untyped-call]

    def join(self) -> None:
        self._main.wait_event(self._done)


class _PinnedDownload(Download):
    def __init__(self, staged: torch.Tensor, done: torch.cuda.Event) -> None:
        self._staged = staged
        self._done = done

    def wait(self) -> NDArray[Any]:
        self._done.synchronize()
        return self._staged.numpy()


def _check_visible(indices: Sequence[int]) -> None:
    needed, visible = max(indices) + 1, torch.cuda.device_count()
    if needed > visible:
        raise ConfigurationError(
            f"The engine would use GPU {', '.join(map(str, sorted(set(indices))))}, which takes "
            f"{needed} visible GPUs, and this process sees {visible}. Lower dp_size, tp_size, "
            "base_gpu_id or gpu_id_step, or widen CUDA_VISIBLE_DEVICES."
        )


@cache
def _torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


def _defaults(memory_gib: float) -> PlatformDefaults:
    if memory_gib >= 60:
        return PlatformDefaults(chunked_prefill_size=8192, max_running_requests=1024)
    return PlatformDefaults(chunked_prefill_size=4096 if memory_gib >= 30 else 2048)
