"""Pinned host memory that kernels address like the GPU's own, so graphs need no copies for it."""

import mmap
import weakref
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from graftwork.api import ConfigurationError

_PORTABLE_AND_MAPPED = 0x1 | 0x2


class _Pinned:
    """Not from torch's pinned allocator, which rounds every size up to a power of two."""

    def __init__(self, size: int) -> None:
        memory = np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), np.uint8)
        runtime: Any = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        address = memory.ctypes.data
        if status := int(runtime.cudaHostRegister(address, size, _PORTABLE_AND_MAPPED)):
            raise OSError(f"CUDA error {status}")
        weakref.finalize(self, _unpin, runtime, memory).atexit = False
        self._layout = {"shape": (size,), "typestr": "|u1", "data": (address, False)}


class _OnDevice(_Pinned):
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return self._layout | {"version": 2}


class _OnHost(_Pinned):
    @property
    def __array_interface__(self) -> dict[str, Any]:
        return self._layout | {"version": 3}


def _unpin(runtime: Any, memory: Any) -> None:
    runtime.cudaHostUnregister(memory.ctypes.data)


def allocate_mapped(size: int, device: torch.device) -> torch.Tensor:
    try:
        return torch.as_tensor(_OnDevice(size), device=device)
    except OSError as error:
        raise ConfigurationError(
            f"No more host memory can be pinned ({error}). Lower cpu_offload_gb."
        ) from error


def allocate_pinned(size: int) -> NDArray[Any]:
    return np.asarray(_OnHost(size))
