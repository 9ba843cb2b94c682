"""A detokenizer that replaces API keys and long numbers in the output, even while it streams.

A secret arrives a few characters at a time, so text that may become one is held until that is
known. Only text is redacted: `output_ids` and logprobs still spell the secret.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import regex  # type: ignore[import-untyped]

from graftwork.api import (
    ConfigurationError,
    Detokenizer,
    DetokenizerContext,
    Provider,
    TextDelta,
    TextRequest,
    TextStream,
    hookimpl,
    option,
)

KEYS_AND_NUMBERS = r"\b(?:sk-|ghp_|hf_|AKIA)[\w-]{16,}|\d(?:[ -]?\d){8,}"
CONTEXT = 16
"""How many characters of what has been shown a pattern can look back on."""


@dataclass(frozen=True)
class RedactOptions:
    """Redaction."""

    redact_pattern: str = option(KEYS_AND_NUMBERS, "A regular expression for what to hide.")
    redact_with: str = option("[redacted]", "What is shown in its place.")


@hookimpl
def graftwork_detokenizers() -> Iterator[Provider]:
    yield Provider("redact", Redact, summary="Hides secrets in the output", options=RedactOptions)


class Redact(Detokenizer):
    def __init__(self, context: DetokenizerContext) -> None:
        super().__init__(context)
        self._inner: Detokenizer = context.build("incremental")
        pattern = context.options.redact_pattern
        try:
            self._secret = regex.compile(pattern)
        except regex.error as error:
            raise ConfigurationError(f"redact_pattern is no regular expression: {error}") from None
        # Nothing follows the end, so this matches only in part: wherever more text could matter.
        self._undecided = regex.compile(rf"(?:{pattern})\Z.")

    def open(self, request: TextRequest) -> TextStream:
        return RedactedStream(self._inner.open(request), self)

    def redact(self, text: str, start: int, *, is_whole: bool) -> tuple[str, int]:
        """What can be shown of `text` from `start`, and where the part to be held begins."""
        shown = ""
        for secret in self._secret.finditer(text, start):
            if not is_whole and self._first_undecided(text, start) <= secret.start():
                break
            if secret[0]:
                shown += text[start : secret.start()] + self.context.options.redact_with
                start = secret.end()
        end = len(text) if is_whole else self._first_undecided(text, start)
        return shown + text[start:end], end

    def _first_undecided(self, text: str, start: int) -> int:
        found = self._undecided.search(text, start, partial=True)
        return found.start() if found else len(text)


class RedactedStream(TextStream):
    def __init__(self, inner: TextStream, rules: Redact) -> None:
        self._inner = inner
        self._rules = rules
        self._before = ""
        self._held = ""

    def push(self, token_ids: Sequence[int], *, final: bool = False) -> TextDelta:
        delta = self._inner.push(token_ids, final=final)
        text = self._before + self._held + delta.text
        is_whole = final or delta.matched is not None
        shown, end = self._rules.redact(text, len(self._before), is_whole=is_whole)
        self._before, self._held = text[:end][-CONTEXT:], text[end:]
        return replace(delta, text=shown)
