"""Finds the text that new ids add, by decoding them together with a few earlier ones."""

from collections.abc import Callable, Sequence

_REPLACEMENT = "\ufffd"
_MAX_PARTIAL = 3
"""An unfinished character is at most three bytes, and so at most three replacements."""
_CONTEXT = 8
"""Characters that keep the oddities at a window's start (a lost space, a cut character) away
from its end."""


class WindowDecoder:
    _window: list[int]
    _text: str
    _limit: int

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt_ids: Sequence[int]) -> None:
        self._decode = decode
        self._keep_tail(prompt_ids)
        self._held = _count_partial(self._text)
        """Replacements at the end of the text, which later ids may turn into a character."""
        self._held_from_prompt = self._held

    def push(self, token_ids: Sequence[int], *, final: bool) -> str:
        text = self._decode([*self._window, *token_ids])
        if text == self._text:
            # A run of skipped tokens would otherwise grow the window without end. Doubling tells
            # them from a space, which may also decode to nothing when it stands alone.
            token_ids = [token_id for token_id in token_ids if self._decode([token_id] * 2)]
        start = len(self._text) - self._held
        self._window += token_ids
        self._text = text
        self._held = 0 if final else _count_partial(text[start:])
        added = text[start : len(text) - self._held]
        if len(self._window) > self._limit and not final:
            self._keep_tail(self._window)
        return self._without_prompt(added) if self._held_from_prompt else added

    def _keep_tail(self, token_ids: Sequence[int]) -> None:
        size = 4
        while len(text := self._decode(token_ids[-size:])) < _CONTEXT and size < len(token_ids):
            size *= 2
        self._window = list(token_ids[-size:])
        self._text = text
        self._limit = 2 * len(self._window) + 8

    def _without_prompt(self, added: str) -> str:
        """A character that the output completes is the output's. One left broken is not."""
        broken = min(self._held_from_prompt, len(added) - len(added.lstrip(_REPLACEMENT)))
        self._held_from_prompt = 0 if added[broken:] else self._held_from_prompt - broken
        return added[broken:]


def _count_partial(text: str) -> int:
    end = text[-_MAX_PARTIAL:]
    return len(end) - len(end.rstrip(_REPLACEMENT))
