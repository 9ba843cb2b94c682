"""One Gaudi accelerator, through Intel's PyTorch bridge.

The bridge has graphs only in its lazy mode, where ops wait for a `mark_step`. So nothing is
recorded here.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from graftwork.api import ConfigurationError, PlatformContext
from graftwork_hardware_accelerator.collectives import registered_group
from graftwork_hardware_accelerator.platform import AcceleratorPlatform, import_vendor_module


class HpuPlatform(AcceleratorPlatform):
    device_type = "hpu"
    visibility = "HABANA_VISIBLE_MODULES"
    unit = "HPU"
    collectives = "hccl"
    pins_memory = False

    def __init__(self, context: PlatformContext) -> None:
        if context.all_device_indices.count(context.device_index) > 1:
            raise ConfigurationError(
                "An HPU serves one process at a time. Set gpu_id_step to 1 or more."
            )
        super().__init__(context)

    def load_runtime(self) -> Any:
        if import_vendor_module("habana_frameworks.torch.utils.internal").is_lazy():
            raise ConfigurationError("The Gaudi bridge is in lazy mode. Set PT_HPU_LAZY_MODE=0.")
        return import_vendor_module("habana_frameworks.torch.hpu")

    def toolkit(self) -> str:
        return "this release of the Gaudi bridge"

    def has_bfloat16(self) -> bool:
        return bool(self.runtime.is_bf16_supported())

    def select_device(self, index: int) -> torch.device:
        """A process acquires one card for good, which is then its only device."""
        self.runtime.set_device(index)
        return torch.device("hpu", self.runtime.current_device())

    def on_device(self) -> AbstractContextManager[object]:
        return nullcontext()

    def total_memory(self) -> int:
        return int(self.runtime.mem_get_info()[1])

    def empty_cache(self) -> None:
        """The bridge takes its whole pool at the start, and never gives any back."""

    def held_and_peak(self) -> tuple[int, int]:
        return self.runtime.memory_allocated(), self.runtime.max_memory_allocated()

    def process_group(self, store: Any, rank: int, size: int) -> Any:
        return registered_group(self.collectives, store, rank, size)
