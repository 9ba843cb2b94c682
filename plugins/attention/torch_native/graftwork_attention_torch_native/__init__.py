"""Paged attention in plain PyTorch."""

from collections.abc import Iterator

from graftwork.api import AttentionBackend, AttentionContext, Capability, Provider, hookimpl


@hookimpl
def graftwork_attention_backends() -> Iterator[Provider]:
    yield Provider(
        "torch_native",
        _build,
        summary="PyTorch's attention over gathered pages, on any device",
        capabilities={
            Capability.DETERMINISTIC,
            Capability.SOFTCAP,
            Capability.SINKS,
            Capability.LATENT,
            Capability.KV_DTYPES,
        },
    )


def _build(context: AttentionContext) -> AttentionBackend:
    from graftwork_attention_torch_native.backend import TorchAttention
    from graftwork_attention_torch_native.deterministic import DeterministicAttention

    return DeterministicAttention(context) if context.deterministic else TorchAttention(context)
