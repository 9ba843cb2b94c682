"""The engine's logprobs in OpenAI's two forms."""

import codecs
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import zip_longest
from typing import Any

from graftwork.api import Tokenizer

Score = tuple[float | None, int, str | None]
"""A logprob, a token id, and a text that these routes don't ask the engine for."""


class Spelling:
    """Looks each of one request's tokens up once."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.bytes = cache(tokenizer.token_bytes)
        self.is_special = cache(self._is_special)

    def text(self, token_id: int) -> str:
        """Parts of a character are escaped, as in `\\xe2`, so that such tokens stay distinct."""
        return self.bytes(token_id).decode(errors="backslashreplace")

    def _is_special(self, token_id: int) -> bool:
        decode = self._tokenizer.decode
        return decode([token_id]) != decode([token_id], skip_special_tokens=False)


def chat_logprobs(spelling: Spelling, meta: dict[str, Any]) -> dict[str, Any]:
    def entry(score: Score) -> dict[str, Any]:
        logprob, token_id, _ = score
        raw = list(spelling.bytes(token_id))
        return {"token": spelling.text(token_id), "bytes": raw, "logprob": logprob}

    content = [
        entry(score) | {"top_logprobs": [entry(other) for other in top]}
        for score, top in _positions(meta, "output")
    ]
    return {"content": content}


class CompletionLogprobs:
    """One choice's logprobs, chunk by chunk. Offsets count characters of the choice's text."""

    def __init__(self, spelling: Spelling, *, skip_special_tokens: bool) -> None:
        self._spelling = spelling
        self._skip_special_tokens = skip_special_tokens
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._offset = 0

    def take(self, meta: dict[str, Any], echoed: str | None) -> dict[str, list[Any]]:
        """The entries for a result or a delta, after those of the prompt if that is `echoed`."""
        prompt = [] if echoed is None else list(_positions(meta, "input"))
        output = list(_positions(meta, "output"))
        offsets = [] if echoed is None else self._place_prompt([s[1] for s, _ in prompt], echoed)
        offsets += [self._place_output(score[1]) for score, _ in output]
        positions = prompt + output
        return {
            "tokens": [self._spelling.text(score[1]) for score, _ in positions],
            "token_logprobs": [score[0] for score, _ in positions],
            "top_logprobs": [None if s[0] is None else self._by_text(top) for s, top in positions],
            "text_offset": offsets,
        }

    def _by_text(self, top: Sequence[Score]) -> dict[str, float | None]:
        """Of two tokens with one spelling, the likelier stays."""
        scores: dict[str, float | None] = {}
        for logprob, token_id, _ in top:
            scores.setdefault(self._spelling.text(token_id), logprob)
        return scores

    def _place_prompt(self, token_ids: Sequence[int], text: str) -> list[int]:
        """A tokenizer may add what the text lacks: special tokens, or a space before a word."""
        offsets = []
        for token_id in token_ids:
            offsets.append(min(self._offset, len(text)))
            piece = self._decoder.decode(self._spelling.bytes(token_id))
            if not text.startswith(piece, self._offset):
                piece = "" if self._spelling.is_special(token_id) else piece.removeprefix(" ")
            self._offset += len(piece)
        self._offset = len(text)
        return offsets

    def _place_output(self, token_id: int) -> int:
        start = self._offset
        if not (self._skip_special_tokens and self._spelling.is_special(token_id)):
            self._offset += len(self._decoder.decode(self._spelling.bytes(token_id)))
        return start


def _positions(meta: dict[str, Any], side: str) -> Iterator[tuple[Score, Sequence[Score]]]:
    scores, tops = meta.get(f"{side}_token_logprobs", ()), meta.get(f"{side}_top_logprobs", ())
    return ((score, top or ()) for score, top in zip_longest(scores, tops))
