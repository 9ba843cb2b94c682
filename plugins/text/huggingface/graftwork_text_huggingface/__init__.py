"""Hugging Face tokenizers and chat templates."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from graftwork.api import Provider, hookimpl, option


@dataclass(frozen=True)
class TokenizerOptions:
    """Hugging Face tokenizers."""

    tokenizer_mode: Literal["auto", "slow"] = option(
        "auto", "slow runs the checkpoint's SentencePiece model instead of the Rust tokenizer."
    )
    chat_template: str | None = option(
        None,
        "A .jinja or .json file, one of the tokenizer's templates by name, or chatml, llama-2 or "
        "vicuna_v1.1.",
    )


@hookimpl
def graftwork_tokenizers() -> Iterator[Provider]:
    yield Provider(
        "huggingface",
        f"{__name__}.tokenizer:HuggingFaceTokenizer",
        summary="The checkpoint's own tokenizer and chat template, loaded by transformers",
        options=TokenizerOptions,
    )
