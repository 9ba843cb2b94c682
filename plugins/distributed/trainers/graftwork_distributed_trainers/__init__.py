"""Takes a trainer's weights by broadcast, in a group of `torch.distributed`."""

from collections.abc import Iterator

from graftwork.api import Provider, hookimpl


@hookimpl
def graftwork_trainer_groups() -> Iterator[Provider]:
    yield Provider("gloo", f"{__name__}.groups:GlooGroup", summary="Broadcasts through the host")
    yield Provider("nccl", f"{__name__}.groups:NcclGroup", summary="Broadcasts from GPU to GPU")
