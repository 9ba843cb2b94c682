"""Runs Graftwork on an NVIDIA GPU."""

from collections.abc import Iterator

from graftwork.api import Capability, PlatformProvider, hookimpl
from graftwork_hardware_accelerator.options import GraphOptions
from graftwork_hardware_cuda.detection import why_unusable


@hookimpl
def graftwork_platforms() -> Iterator[PlatformProvider]:
    yield PlatformProvider(
        "cuda",
        "graftwork_hardware_cuda.platform:CudaPlatform",
        summary="An NVIDIA GPU, with CUDA graphs",
        options=GraphOptions,
        check=why_unusable,
        capabilities={Capability.OVERLAP, Capability.MIXED_BATCHES, Capability.HOST_MEMORY},
        prefers={
            "attention": ["triton", "flashinfer", "torch_native"],
            "prefill_attention": ["fa3", "triton", "flashinfer", "torch_native"],
            "kernels": ["triton", "torch"],
            "lora": ["triton", "torch"],
            "sampler": ["triton", "torch"],
        },
    )
