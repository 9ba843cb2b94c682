"""A tokenizer that cleans each prompt, and leaves the rest to the checkpoint's own.

Pasted text can hold characters that a person doesn't see but a model reads. These are dropped, and
accents are composed, so that prompts which look the same share their cached prefix. In a chat's
messages, the spelling of a special token is broken up, so that it can't start another turn.
"""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from graftwork.api import Chat, Encoded, Provider, Tokenizer, TokenizerContext, hookimpl

# Soft hyphens, zero-width spaces, direction overrides and tags. Not the joiners, which Persian,
# the Indic scripts and emoji need.
INVISIBLE = re.compile("[\xad\u200b\u2060\ufeff\u202a-\u202e\u2066-\u2069\U000e0000-\U000e007f]")


@hookimpl
def graftwork_tokenizers() -> Iterator[Provider]:
    yield Provider("clean_prompts", CleanPrompts, summary="Drops hidden characters from prompts")


def clean(text: str) -> str:
    return unicodedata.normalize("NFC", INVISIBLE.sub("", text))


class CleanPrompts(Tokenizer):
    def __init__(self, context: TokenizerContext) -> None:
        super().__init__(context)
        self._inner: Tokenizer = context.build("huggingface")
        self.eos_token_ids = self._inner.eos_token_ids
        self.special_ids = self._inner.special_ids
        self.chat_template = self._inner.chat_template
        spellings = [self.decode([id_], skip_special_tokens=False) for id_ in self.special_ids]
        starts = [f"{re.escape(s[0])}(?={re.escape(s[1:])})" for s in spellings if len(s) > 1]
        self._special_start = re.compile("|".join(starts) or "(?!)")

    def encode(self, texts: Sequence[str], *, add_special_tokens: bool = True) -> list[list[int]]:
        return self._inner.encode(list(map(clean, texts)), add_special_tokens=add_special_tokens)

    def encode_inputs(
        self, inputs: Sequence[str | tuple[str, str]], *, max_length: int | None = None
    ) -> list[Encoded]:
        cleaned = [clean(x) if isinstance(x, str) else (clean(x[0]), clean(x[1])) for x in inputs]
        return self._inner.encode_inputs(cleaned, max_length=max_length)

    def encode_chat(self, chat: Chat) -> list[int]:
        return self._inner.encode_chat(replace(chat, messages=self._as_text(chat.messages)))

    def _as_text(self, value: Any) -> Any:
        """A copy of some JSON, with each string cleaned and free of special tokens."""
        match value:
            case str():
                # Cleaning comes first, since it may join the halves of a special token.
                return self._special_start.sub(r"\g<0> ", clean(value))
            case Mapping():
                return {key: self._as_text(item) for key, item in value.items()}
            case list() | tuple():
                return [self._as_text(item) for item in value]
        return value

    def decode(
        self,
        token_ids: Sequence[int],
        *,
        skip_special_tokens: bool = True,
        spaces_between_special_tokens: bool = True,
    ) -> str:
        return self._inner.decode(
            token_ids,
            skip_special_tokens=skip_special_tokens,
            spaces_between_special_tokens=spaces_between_special_tokens,
        )

    def token_bytes(self, token_id: int) -> bytes:
        return self._inner.token_bytes(token_id)

    def vocabulary(self, size: int) -> list[bytes]:
        return self._inner.vocabulary(size)

    def save(self, directory: Path) -> None:
        self._inner.save(directory)
