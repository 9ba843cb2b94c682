"""Paged and shared-prefix attention in Triton."""

from collections.abc import Iterator
from dataclasses import dataclass

from graftwork.api import AttentionBackend, AttentionContext, Capability, Provider, hookimpl, option
from graftwork_kernels_triton import why_unusable


@dataclass(frozen=True)
class SharingOptions:
    """Shared-prefix attention."""

    disable_shared_prefix_attention: bool = option(
        False, "Read a common prefix again for each request that has it."
    )
    shared_prefix_min_saving: int = option(
        8192, "Share prefixes in steps where that saves reading this many tokens of KV.", minimum=0
    )


@hookimpl
def graftwork_attention_backends() -> Iterator[Provider]:
    yield Provider(
        "triton",
        _build,
        summary="Paged attention that reads a common prefix once for its group, on a GPU",
        options=SharingOptions,
        check=why_unusable,
        capabilities={
            Capability.RECORDABLE,
            Capability.SHARED_PREFIXES,
            Capability.DETERMINISTIC,
            Capability.SOFTCAP,
            Capability.SINKS,
            Capability.LATENT,
            Capability.KV_DTYPES,
        },
    )


def _build(context: AttentionContext) -> AttentionBackend:
    from graftwork_attention_triton.causal import CausalAttention
    from graftwork_attention_triton.decode import DecodeAttention

    # Splitting a request's keys would make its sums depend on the batch.
    splits = context.phase == "decode" and not context.deterministic
    return DecodeAttention(context) if splits else CausalAttention(context)
