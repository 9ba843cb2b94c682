"""Paged attention through FlashInfer."""

from collections.abc import Iterator
from importlib.util import find_spec

from graftwork.api import Provider, hookimpl


@hookimpl
def graftwork_attention_backends() -> Iterator[Provider]:
    yield Provider(
        "flashinfer",
        "graftwork_attention_flashinfer.backend:FlashInferAttention",
        summary="FlashInfer's kernels for any recent NVIDIA GPU",
        check=_why_unusable,
    )
    yield Provider(
        "fa3",
        "graftwork_attention_flashinfer.backend:HopperAttention",
        summary="FlashInfer's FlashAttention 3 kernels, for Hopper GPUs",
        check=_why_unusable,
    )


def _why_unusable() -> str | None:
    return None if find_spec("flashinfer") else "the flashinfer-python package is not installed"
