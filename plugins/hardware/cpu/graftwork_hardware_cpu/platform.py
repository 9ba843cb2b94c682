"""The CPU as a device: work is done by the time that the launching call returns."""

import ctypes
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray

from graftwork.api import ConfigurationError, Download, Platform, PlatformContext, PlatformDefaults
from graftwork_hardware_cpu.huge_pages import move_to_huge_pages
from graftwork_hardware_cpu.recording import TapeRecorder
from graftwork_hardware_host import limits

logger = logging.getLogger("graftwork")

# The machine is probably doing other work too.
DEFAULT_KV_SHARE = 0.25
_BFLOAT16_FEATURES = ("avx512_bf16", "amx_bf16", "bf16")


class CpuPlatform(Platform):
    device = torch.device("cpu")
    # Small chunks keep streams moving while a long prompt is read.
    defaults = PlatformDefaults(page_size=16, chunked_prefill_size=512, max_running_requests=64)

    def __init__(self, context: PlatformContext) -> None:
        super().__init__(context)
        self._num_sharing = len(context.all_device_indices)
        if list(context.all_device_indices) != list(range(self._num_sharing)):
            logger.warning("base_gpu_id and gpu_id_step have no effect on a CPU.")
        self.recorder = self.tape_recorder = TapeRecorder()

    @contextmanager
    def activate(self) -> Iterator[None]:
        before = torch.get_num_threads()
        # PyTorch counts the machine's cores, whatever share of them the container has.
        threads = before if "OMP_NUM_THREADS" in os.environ else min(before, limits.cores())
        torch.set_num_threads(max(threads // self._num_sharing, 1))
        try:
            yield
        finally:
            torch.set_num_threads(before)

    def allows_host_work(self) -> bool:
        self.tape_recorder.refuse_host_work()
        return True

    def choose_dtype(self, stored: torch.dtype | None) -> torch.dtype:
        if stored == torch.bfloat16 and _has_native_bfloat16():
            return torch.bfloat16
        return torch.float32

    def settle_weights(self, weights: Iterable[torch.Tensor]) -> None:
        move_to_huge_pages(weights)

    def kv_budget(self, rehearse: Callable[[], None]) -> int:
        host = limits.memory()
        fraction = self.context.memory_fraction
        if fraction is None:
            return int(host.available * DEFAULT_KV_SHARE) // self._num_sharing
        allowed = int(host.total * fraction) // self._num_sharing
        held = psutil.Process().memory_info().rss
        if allowed <= held:
            raise ConfigurationError(
                f"mem_fraction_static={fraction} allows {allowed / 2**30:.2f} GiB, and "
                f"{held / 2**30:.2f} GiB is in use before any KV. Raise it, or leave it unset."
            )
        return min(allowed - held, host.available // self._num_sharing)

    def upload(self, array: NDArray[Any], into: torch.Tensor | None = None) -> torch.Tensor:
        self.tape_recorder.refuse_host_work()
        snapshot = torch.from_numpy(array.copy())
        return snapshot if into is None else into.copy_(snapshot)

    def download(self, tensor: torch.Tensor) -> Download:
        return _FinishedDownload(tensor.numpy().copy())

    def synchronize(self) -> None:
        """Nothing is ever pending."""

    def allocate_pinned(self, size: int) -> NDArray[Any]:
        limits.require_memory(size)
        return np.empty(size, np.uint8)

    def trim_memory(self) -> None:
        self.tape_recorder.forget_buffers()
        # glibc keeps freed blocks of up to 32 MiB for itself. Other C libraries lack the call.
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)


class _FinishedDownload(Download):
    def __init__(self, array: NDArray[Any]) -> None:
        self._array = array

    def wait(self) -> NDArray[Any]:
        return self._array


def _has_native_bfloat16() -> bool:
    """Emulated bfloat16 is slower than float32, and torch reaches the real thing by oneDNN."""
    features: Mapping[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    has_onednn: bool = torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
    return has_onednn and any(features.get(name) for name in _BFLOAT16_FEATURES)
