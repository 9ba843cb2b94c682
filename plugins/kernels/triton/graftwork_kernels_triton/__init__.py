"""Fused transformer blocks in Triton."""

from collections.abc import Iterator
from importlib.util import find_spec

from graftwork.api import Capability, Provider, hookimpl


def why_unusable() -> str | None:
    return None if find_spec("triton") else "the triton package is not installed"


@hookimpl
def graftwork_kernels() -> Iterator[Provider]:
    yield Provider(
        "triton",
        "graftwork_kernels_triton.provider:TritonKernels",
        summary="Projections with their norm, rotary, gate and residual fused in, on a GPU",
        check=why_unusable,
        capabilities={Capability.DETERMINISTIC},
    )
