"""Runs Graftwork on an AMD GPU."""

from collections.abc import Iterator

from graftwork.api import Capability, PlatformProvider, hookimpl
from graftwork_hardware_accelerator import NOT_YET_RUN, detection
from graftwork_hardware_accelerator.options import GraphOptions


@hookimpl
def graftwork_platforms() -> Iterator[PlatformProvider]:
    yield PlatformProvider(
        "rocm",
        "graftwork_hardware_rocm.platform:RocmPlatform",
        summary=f"An AMD GPU, with HIP graphs; {NOT_YET_RUN}",
        options=GraphOptions,
        check=_why_unusable,
        capabilities={Capability.OVERLAP, Capability.MIXED_BATCHES},
        prefers={
            "attention": ["triton", "torch_native"],
            "kernels": ["triton", "torch"],
            "lora": ["triton", "torch"],
            "sampler": ["triton", "torch"],
        },
    )


def _why_unusable() -> str | None:
    for variable in ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
        if detection.hides_all(variable):
            return f"{variable} hides every GPU"
    files = detection.device_files("kfd")
    if reason := detection.why_unreachable(files, "AMD GPU driver (/dev/kfd)"):
        return reason
    return None if detection.torch_has("hip") else "the installed torch is not a ROCm build"
