"""Tells whether a GPU can be used, without importing torch or starting CUDA."""

import ctypes
import sys
from functools import cache

from graftwork_hardware_accelerator.detection import hides_all, torch_has


def why_unusable() -> str | None:
    if hides_all("CUDA_VISIBLE_DEVICES"):
        return "CUDA_VISIBLE_DEVICES hides every GPU"
    if not _count_gpus():
        return "no NVIDIA driver with a GPU was found"
    if not torch_has("cuda"):
        return "the installed torch is not a CUDA build"
    return None


@cache
def _count_gpus() -> int:
    # The management library, unlike the driver's own, leaves the process safe to fork.
    try:
        nvml = ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
    except OSError:
        return 0
    count = ctypes.c_uint(0)
    if nvml.nvmlInit_v2() == 0:
        nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
        nvml.nvmlShutdown()
    return count.value
