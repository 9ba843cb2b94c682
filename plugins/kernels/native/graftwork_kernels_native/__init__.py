"""Projections, attention and sampling in C, compiled for the processor at hand."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

from graftwork.api import Capability, Provider, hookimpl, option
from graftwork_kernels_native.compiler import why_unusable


@dataclass(frozen=True)
class NativeOptions:
    cpu_instructions: Literal["auto", "avx512_bf16", "avx512", "avx2", "portable"] = option(
        "auto", "The instruction set of the native kernels. By default, the best that there is."
    )


_native = partial(Provider, "native", check=why_unusable, options=NativeOptions)


@hookimpl
def graftwork_kernels() -> Iterator[Provider]:
    yield _native(
        "graftwork_kernels_native.kernels:build",
        summary="Projections with their norm, gate and residual fused in, on a CPU",
        capabilities={Capability.KV_DTYPES},
    )


@hookimpl
def graftwork_attention_backends() -> Iterator[Provider]:
    yield _native(
        "graftwork_kernels_native.attention:NativeAttention",
        summary="Paged attention with shared prefixes, on a CPU",
        aliases=["intel_amx"],
        capabilities={
            Capability.RECORDABLE,
            Capability.SHARED_PREFIXES,
            Capability.SOFTCAP,
            Capability.SINKS,
            Capability.LATENT,
        },
    )


@hookimpl
def graftwork_samplers() -> Iterator[Provider]:
    yield _native(
        "graftwork_kernels_native.sampler:NativeSampler",
        summary="Top-k and top-p without a sort, on a CPU",
        capabilities={Capability.DETERMINISTIC},
    )
