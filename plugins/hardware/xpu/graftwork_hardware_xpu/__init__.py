"""Runs Graftwork on an Intel GPU."""

from collections.abc import Iterator

from graftwork.api import Capability, PlatformProvider, hookimpl
from graftwork_hardware_accelerator import NOT_YET_RUN, detection
from graftwork_hardware_accelerator.options import GraphOptions

_INTEL = 0x8086


@hookimpl
def graftwork_platforms() -> Iterator[PlatformProvider]:
    yield PlatformProvider(
        "xpu",
        "graftwork_hardware_xpu.platform:XpuPlatform",
        summary=f"An Intel GPU, with XPU graphs; {NOT_YET_RUN}",
        options=GraphOptions,
        check=_why_unusable,
        capabilities={Capability.OVERLAP, Capability.MIXED_BATCHES},
        prefers={"attention": ["torch_native"], "kernels": ["torch"], "sampler": ["torch"]},
    )


def _why_unusable() -> str | None:
    files = detection.made_by(_INTEL, "drm", detection.device_files("dri/renderD*"))
    if reason := detection.why_unreachable(files, "Intel GPU (/dev/dri)"):
        return reason
    return None if detection.torch_has("xpu") else "the installed torch is not an XPU build"
