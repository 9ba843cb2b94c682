"""bitsandbytes' nf4, fp4 and LLM.int8 checkpoints, and nf4 on load."""

from collections.abc import Iterator

from graftwork.api import Provider, hookimpl


@hookimpl
def graftwork_quantizations() -> Iterator[Provider]:
    yield Provider(
        "bitsandbytes",
        f"{__name__}.quantization:BitsAndBytes",
        summary="nf4, fp4 and LLM.int8 checkpoints, or plain weights packed as nf4",
        handles=lambda method: method == "bitsandbytes",
    )


@hookimpl
def graftwork_loaders() -> Iterator[Provider]:
    yield Provider(
        "bitsandbytes",
        f"{__name__}.loader:BitsAndBytesLoader",
        summary="safetensors or pt, with quantization=bitsandbytes",
    )
