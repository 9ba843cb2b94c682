"""One Intel GPU, through `torch.xpu`."""

from typing import Any

import torch

from graftwork.api import ConfigurationError
from graftwork_hardware_accelerator.graphs import GraphApi
from graftwork_hardware_accelerator.platform import AcceleratorPlatform


class XpuPlatform(AcceleratorPlatform):
    device_type = "xpu"
    visibility = "ZE_AFFINITY_MASK"
    collectives = "xccl"
    caches = {"SYCL_CACHE_DIR": "sycl"}

    def toolkit(self) -> str:
        return f"oneAPI {torch.version.xpu}"

    def has_bfloat16(self) -> bool:
        return bool(self.runtime.is_bf16_supported(including_emulation=False))

    def graph_api(self) -> GraphApi:
        xpu = self.runtime
        return GraphApi(
            new_graph=xpu.XPUGraph,
            new_pool=xpu.graph_pool_handle,
            leave_pool=lambda pool: torch._C._xpu_endAllocateToPool(xpu.current_device(), pool),
        )

    def process_group(self, store: Any, rank: int, size: int) -> Any:
        if not (xccl := getattr(torch.distributed, "ProcessGroupXCCL", None)):
            raise ConfigurationError("Several ranks need xccl, which this build of torch lacks.")
        return xccl(store, rank, size, xccl.Options())
