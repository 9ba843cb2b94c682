"""Streams checkpoints from HTTP, S3 and other fsspec URLs."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from graftwork.api import Provider, hookimpl, option
from graftwork_text_huggingface import TokenizerOptions


@dataclass(frozen=True)
class RemoteOptions:
    """Checkpoints at a URL."""

    remote_retries: int = option(
        4, "How often a read of the model that fails is tried again.", minimum=0
    )
    remote_timeout: float = option(
        60.0, "Seconds of silence after which such a read fails.", minimum=0.001
    )


def is_url(path: str) -> bool:
    return bool(re.match(r"[a-zA-Z][a-zA-Z0-9+.-]*://", path))


@hookimpl
def graftwork_loaders() -> Iterator[Provider]:
    yield Provider(
        "remote",
        f"{__name__}.loader:open_remote",
        summary="safetensors or sharded_state streamed from a URL, such as https:// or s3://",
        options=RemoteOptions,
        handles=is_url,
    )


@hookimpl
def graftwork_tokenizers() -> Iterator[Provider]:
    yield Provider(
        "remote",
        f"{__name__}.tokenizer:RemoteTokenizer",
        summary="The huggingface tokenizer, with its files from a URL",
        options=TokenizerOptions,
        handles=is_url,
    )
