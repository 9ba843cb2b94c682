"""Token sampling in Triton."""

from collections.abc import Iterator

from graftwork.api import Capability, Provider, hookimpl
from graftwork_kernels_triton import why_unusable


@hookimpl
def graftwork_samplers() -> Iterator[Provider]:
    yield Provider(
        "triton",
        "graftwork_sampling_triton.sampler:TritonSampler",
        summary="Seeded sampling without a sort, on a GPU",
        check=why_unusable,
        capabilities={Capability.RECORDABLE, Capability.DETERMINISTIC},
    )
