"""Every Graftwork op in plain PyTorch."""

from collections.abc import Iterator

from graftwork.api import Capability, KernelContext, Kernels, Provider, hookimpl


@hookimpl
def graftwork_kernels() -> Iterator[Provider]:
    yield Provider(
        "torch",
        _build,
        summary="Every op in plain PyTorch, on any device",
        capabilities={Capability.DETERMINISTIC, Capability.KV_DTYPES},
    )


def _build(context: KernelContext) -> Kernels:
    from graftwork_kernels_torch.deterministic import DeterministicKernels
    from graftwork_kernels_torch.ops import TorchKernels

    return DeterministicKernels(context) if context.deterministic else TorchKernels(context)
