"""The machine's accelerators and software, whichever plugins are installed."""

import platform
import sys
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import psutil

ROOT = Path("/")
_DISPLAY, _ACCELERATOR = 0x03, 0x12  # PCI classes
_LIBRARIES = (
    "graftwork-core", "torch", "transformers", "triton", "triton-rocm", "flashinfer-python",
    "torch-npu", "habana-torch-plugin",
)  # fmt: skip


@dataclass(frozen=True)
class Family:
    label: str
    platform: str
    """Also the name of its extra."""
    vendor: int
    classes: tuple[int, ...]
    files: str | None = None
    """Its device files, for sandboxes that hide the PCI bus."""
    build: str | None = None
    """The build of torch that it needs."""


FAMILIES = (
    Family("NVIDIA GPU", "cuda", 0x10DE, (_DISPLAY,), "nvidia[0-9]*", "CUDA"),
    Family("AMD GPU", "rocm", 0x1002, (_DISPLAY, _ACCELERATOR), "kfd", "ROCm"),
    Family("Ascend NPU", "npu", 0x19E5, (_ACCELERATOR,), "davinci[0-9]*"),
    Family("Intel GPU", "xpu", 0x8086, (_DISPLAY,), build="XPU"),
    Family("Gaudi accelerator", "hpu", 0x1DA3, (_ACCELERATOR,)),
)


def find_accelerators() -> dict[Family, int]:
    on_bus = []
    for device in ROOT.glob("sys/bus/pci/devices/*"):
        with suppress(OSError, ValueError):
            vendor, code = (int((device / name).read_text(), 16) for name in ("vendor", "class"))
            on_bus.append((vendor, code >> 16))
    counts = {
        family: sum(vendor == family.vendor and kind in family.classes for vendor, kind in on_bus)
        or len(list(ROOT.glob(f"dev/{family.files}")) if family.files else ())
        for family in FAMILIES
    }
    return {family: count for family, count in counts.items() if count}


def describe_host() -> str:
    name = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = (ROOT / "proc/cpuinfo").read_text().splitlines()
        name = next(line for line in lines if line.startswith("model name")).partition(": ")[2]
    memory = psutil.virtual_memory().total / 2**30
    return f"{name}, {psutil.cpu_count()} threads, {memory:.1f} GiB"


def find_versions() -> dict[str, str]:
    versions = {"system": platform.platform(), "python": sys.version.split()[0]}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def torch_build() -> str:
    """Such as `CUDA 13.0`. Importing torch also imports vendors' packages, so anything may fail."""
    from torch import version

    toolkits = {"ROCm": version.hip, "CUDA": version.cuda, "XPU": version.xpu}
    return next((f"{name} {release}" for name, release in toolkits.items() if release), "CPU")
