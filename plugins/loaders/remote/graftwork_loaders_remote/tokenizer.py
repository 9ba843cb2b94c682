"""The Hugging Face tokenizer, with its files at a URL."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from graftwork.api import Source, TokenizerContext
from graftwork_loaders_remote import RemoteOptions
from graftwork_loaders_remote.mirror import Mirror
from graftwork_loaders_remote.store import AbsentError, Store
from graftwork_text_huggingface.tokenizer import HuggingFaceTokenizer

# HTTP can't list a directory.
_FILES = (
    "added_tokens.json",
    "additional_chat_templates/tool_use.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "merges.txt",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)


class RemoteTokenizer(HuggingFaceTokenizer):
    def __init__(self, context: TokenizerContext) -> None:
        self._mirror = mirror = Mirror(Store(context.source, RemoteOptions()))

        def copy(name: str) -> None:
            with suppress(AbsentError):
                mirror.fetch(name)

        with ThreadPoolExecutor(len(_FILES)) as pool:
            list(pool.map(copy, _FILES))
        with mirror.naming_the_url():
            super().__init__(replace(context, source=Source(path=str(mirror.directory))))
