"""Runs Graftwork on a CPU."""

from collections.abc import Iterator

from graftwork.api import Capability, PlatformProvider, hookimpl


@hookimpl
def graftwork_platforms() -> Iterator[PlatformProvider]:
    yield PlatformProvider(
        "cpu",
        "graftwork_hardware_cpu.platform:CpuPlatform",
        summary="The host's processor and memory",
        accelerator=False,
        capabilities={Capability.MIXED_BATCHES},
        prefers={
            "attention": ["native", "torch_native"],
            "kernels": ["native", "torch"],
            "sampler": ["native", "torch"],
        },
    )
