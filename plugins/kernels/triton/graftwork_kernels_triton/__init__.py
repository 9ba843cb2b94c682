"""Fused transformer blocks in Triton."""

from collections.abc import Iterator
from importlib.util import find_spec

from graftwork.api import Capability, KernelContext, Kernels, Provider, hookimpl


def why_unusable() -> str | None:
    return None if find_spec("triton") else "the triton package is not installed"


@hookimpl
def graftwork_kernels() -> Iterator[Provider]:
    yield Provider(
        "triton",
        _build,
        summary="Projections with their norm, rotary, gate and residual fused in, on a GPU",
        check=why_unusable,
        capabilities={Capability.DETERMINISTIC, Capability.KV_DTYPES},
    )


def _build(context: KernelContext) -> Kernels:
    from graftwork_kernels_triton.pool import check_pool_type
    from graftwork_kernels_triton.provider import TritonKernels

    kernels = TritonKernels(context)
    check_pool_type(context.kv_dtype)
    return kernels
