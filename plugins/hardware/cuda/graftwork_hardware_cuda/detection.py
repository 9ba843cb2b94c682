"""Tells whether a GPU can be used, without importing torch or starting CUDA."""

import ctypes
import os
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path


def why_unusable() -> str | None:
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every GPU"
    if not _count_gpus():
        return "no NVIDIA driver with a GPU was found"
    if not _torch_has_cuda():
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


def _torch_has_cuda() -> bool:
    spec = find_spec("torch")
    return bool(spec and spec.origin and any(Path(spec.origin).parent.glob("lib/*torch_cuda*")))
