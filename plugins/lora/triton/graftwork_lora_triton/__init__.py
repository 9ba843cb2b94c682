"""Applies many LoRA adapters in one batch with Triton kernels."""

from collections.abc import Iterator

from graftwork.api import Provider, hookimpl
from graftwork_kernels_triton import why_unusable
from graftwork_lora_torch.options import LoraOptions


@hookimpl
def graftwork_lora_backends() -> Iterator[Provider]:
    yield Provider(
        "triton",
        "graftwork_lora_triton.backend:TritonLora",
        summary="PEFT's LoRA adapters in two kernels for each stacked projection, on a GPU",
        aliases=("csgmv",),
        options=LoraOptions,
        check=why_unusable,
    )
