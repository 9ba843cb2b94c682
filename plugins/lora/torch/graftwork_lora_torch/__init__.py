"""Keeps PEFT's LoRA adapters, and applies them in plain PyTorch."""

from collections.abc import Iterator

from graftwork.api import Provider, hookimpl
from graftwork_lora_torch.options import LoraOptions


@hookimpl
def graftwork_lora_backends() -> Iterator[Provider]:
    yield Provider(
        "torch",
        "graftwork_lora_torch.backend:TorchLora",
        summary="PEFT's LoRA adapters in plain PyTorch, on any device",
        aliases=("torch_native",),
        options=LoraOptions,
    )
