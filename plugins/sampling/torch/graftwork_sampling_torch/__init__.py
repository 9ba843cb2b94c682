"""Token sampling in plain PyTorch."""

from collections.abc import Iterator

from graftwork.api import Capability, Provider, hookimpl


@hookimpl
def graftwork_samplers() -> Iterator[Provider]:
    yield Provider(
        "torch",
        "graftwork_sampling_torch.sampler:TorchSampler",
        summary="Seeded sampling in plain PyTorch, on any device",
        aliases=("pytorch",),
        capabilities={Capability.RECORDABLE, Capability.DETERMINISTIC},
    )
