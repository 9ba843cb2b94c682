"""llama.cpp's GGUF files: their weights, tokenizer and chat template."""

from collections.abc import Iterator

from graftwork.api import Provider, hookimpl
from graftwork_loaders_gguf.paths import is_model, is_tokenizer
from graftwork_text_huggingface import TokenizerOptions


@hookimpl
def graftwork_loaders() -> Iterator[Provider]:
    yield Provider(
        "gguf",
        f"{__name__}.loader:GGUFLoader",
        summary="A .gguf file or its splits, from a directory or the Hub",
        handles=is_model,
    )


@hookimpl
def graftwork_tokenizers() -> Iterator[Provider]:
    yield Provider(
        "gguf",
        f"{__name__}.tokenizer:GGUFTokenizer",
        summary="The tokenizer and chat template in a .gguf file",
        options=TokenizerOptions,
        handles=is_tokenizer,
    )


@hookimpl
def graftwork_quantizations() -> Iterator[Provider]:
    yield Provider(
        "gguf",
        f"{__name__}.quantization:GGUFQuantization",
        summary="The quantized blocks of a .gguf file",
        handles=lambda method: method == "gguf",
    )
