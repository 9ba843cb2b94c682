"""One NVIDIA GPU."""

from typing import Any

import torch
from numpy.typing import NDArray

from graftwork_hardware_accelerator.graphs import THREAD_LOCAL, GraphApi
from graftwork_hardware_accelerator.platform import AcceleratorPlatform
from graftwork_hardware_cuda.host_memory import allocate_mapped, allocate_pinned

_INLINE_BYTES = 16 * 1024
"""The driver takes up to 64 KiB of pageable memory without waiting, but by then gains little."""


class CudaPlatform(AcceleratorPlatform):
    device_type = "cuda"
    visibility = "CUDA_VISIBLE_DEVICES"
    collectives = "nccl"
    caches = {
        "CUDA_CACHE_PATH": "cuda",
        "FLASHINFER_WORKSPACE_BASE": "flashinfer",
        "TRITON_CACHE_DIR": "triton",
    }
    has_run_on_hardware = True

    def toolkit(self) -> str:
        return f"CUDA {torch.version.cuda}"

    def has_bfloat16(self) -> bool:
        return bool(self.properties.major >= 8)

    def graph_api(self) -> GraphApi:
        cuda = self.runtime
        return GraphApi(
            new_graph=cuda.CUDAGraph,
            new_pool=cuda.graph_pool_handle,
            leave_pool=lambda pool: torch._C._cuda_endAllocateToPool(cuda.current_device(), pool),
            capture_keywords=THREAD_LOCAL,
        )

    def upload(self, array: NDArray[Any], into: torch.Tensor | None = None) -> torch.Tensor:
        if array.nbytes > _INLINE_BYTES:
            return super().upload(array, into)
        pageable = torch.from_numpy(array.copy())  # The original may be pinned, and read later.
        if into is None:
            return pageable.to(self.device, non_blocking=True)
        return into.copy_(pageable, non_blocking=True)

    def allocate_on_host(self, size: int) -> torch.Tensor:
        return allocate_mapped(size, self.device)

    def pin(self, size: int) -> NDArray[Any]:
        return allocate_pinned(size)
