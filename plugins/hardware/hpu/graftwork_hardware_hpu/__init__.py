"""Runs Graftwork on an Intel Gaudi accelerator."""

from collections.abc import Iterator
from importlib.util import find_spec

from graftwork.api import Capability, PlatformProvider, hookimpl
from graftwork_hardware_accelerator import NOT_YET_RUN, detection

_HABANA = 0x1DA3


@hookimpl
def graftwork_platforms() -> Iterator[PlatformProvider]:
    yield PlatformProvider(
        "hpu",
        "graftwork_hardware_hpu.platform:HpuPlatform",
        summary=f"An Intel Gaudi accelerator, in eager mode; {NOT_YET_RUN}",
        check=_why_unusable,
        capabilities={Capability.MIXED_BATCHES},
        prefers={"attention": ["torch_native"], "kernels": ["torch"], "sampler": ["torch"]},
    )


def _why_unusable() -> str | None:
    files = detection.made_by(_HABANA, "accel", detection.device_files("accel/accel[0-9]*"))
    if reason := detection.why_unreachable(files, "Gaudi accelerator (/dev/accel)"):
        return reason
    if not find_spec("habana_frameworks"):
        return "Intel Gaudi's PyTorch bridge (habana_frameworks) is not installed"
    return None
