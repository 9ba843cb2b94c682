"""One Ascend NPU, through `torch_npu`."""

from dataclasses import replace
from typing import Any

from graftwork.api import PlatformDefaults
from graftwork_hardware_accelerator.collectives import registered_group
from graftwork_hardware_accelerator.graphs import THREAD_LOCAL, GraphApi
from graftwork_hardware_accelerator.platform import AcceleratorPlatform, import_vendor_module


class NpuPlatform(AcceleratorPlatform):
    device_type = "npu"
    visibility = "ASCEND_RT_VISIBLE_DEVICES"
    unit = "NPU"
    collectives = "hccl"
    caches = {"ASCEND_CACHE_PATH": "."}  # CANN wants a folder that exists.

    def load_runtime(self) -> Any:
        self.torch_npu = import_vendor_module("torch_npu")
        return self.torch_npu.npu

    def toolkit(self) -> str:
        return "the installed CANN"

    def has_bfloat16(self) -> bool:
        return bool(self.runtime.is_bf16_supported())

    def choose_defaults(self, memory_gib: float) -> PlatformDefaults:
        """The page size is the one that Huawei recommends for its paged attention."""
        return replace(super().choose_defaults(memory_gib), page_size=128)

    def graph_api(self) -> GraphApi:
        npu, native = self.runtime, self.torch_npu._C
        return GraphApi(
            new_graph=npu.NPUGraph,
            new_pool=npu.graph_pool_handle,
            leave_pool=lambda pool: native._npu_endAllocateToPool(npu.current_device(), pool),
            capture_keywords=THREAD_LOCAL,
            scarce=True,  # Each takes one of 2,048 streams, and a step has one for each layer.
        )

    def process_group(self, store: Any, rank: int, size: int) -> Any:
        return registered_group(self.collectives, store, rank, size)
