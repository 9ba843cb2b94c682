"""One AMD GPU. A ROCm build of torch drives it under CUDA's names, and RCCL under NCCL's."""

import torch

from graftwork_hardware_accelerator.graphs import THREAD_LOCAL, GraphApi
from graftwork_hardware_accelerator.platform import AcceleratorPlatform


class RocmPlatform(AcceleratorPlatform):
    device_type = "cuda"
    visibility = "HIP_VISIBLE_DEVICES"
    collectives = "nccl"
    caches = {"TRITON_CACHE_DIR": "triton"}

    def toolkit(self) -> str:
        return f"ROCm {torch.version.hip}"

    def has_bfloat16(self) -> bool:
        return bool(self.runtime.is_bf16_supported())

    def graph_api(self) -> GraphApi:
        hip = self.runtime
        return GraphApi(
            new_graph=hip.CUDAGraph,
            new_pool=hip.graph_pool_handle,
            leave_pool=lambda pool: torch._C._cuda_endAllocateToPool(hip.current_device(), pool),
            capture_keywords=THREAD_LOCAL,
        )
