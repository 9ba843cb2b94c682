"""Reads one streamed answer, and notes when its tokens came."""

from dataclasses import dataclass, field
from typing import Any

import msgspec


class Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    finish_reason: Any = None
    """In SGLang's `meta_info`, which has the same names for the counts."""


class Delta(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class Choice(msgspec.Struct):
    text: str | None = None
    delta: Delta | None = None
    finish_reason: str | None = None

    @property
    def has_output(self) -> bool:
        if delta := self.delta:
            return bool(delta.content or delta.reasoning_content or delta.reasoning)
        # A token may be part of a character, and so add no text.
        return bool(self.text) or (self.text is not None and not self.finish_reason)


class Event(msgspec.Struct):
    """Only what is timed or counted. The decoder skips the rest without building it."""

    choices: list[Choice] | None = None
    usage: Usage | None = None
    meta_info: Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(Event).decode


@dataclass
class Trace:
    """One request, with times from `time.perf_counter`."""

    sent: float
    ended: float = 0.0
    arrivals: list[float] = field(default_factory=list)
    """Of each chunk that carried output."""
    usage: Usage = field(default_factory=Usage)
    finish_reason: str | None = None
    error: str | None = None
    _rest: bytes = b""

    @property
    def output_tokens(self) -> int:
        counted = self.usage.completion_tokens
        return len(self.arrivals) if counted is None else counted

    def feed(self, data: bytes, now: float) -> None:
        """Take the next bytes of the stream, wherever they were cut."""
        *lines, self._rest = (self._rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and b"[DONE]" not in line[:12]:
                self._record(_decode(line[5:]), now)

    def finish(self, now: float) -> None:
        self.feed(b"\n", now)
        self.ended = now
        if self.finish_reason is None:
            self.error = self.error or "The stream ended without a finish reason."
        elif self.finish_reason in ("abort", "error"):
            self.error = self.error or "The server aborted the request."
        elif not self.arrivals:
            self.arrivals.append(now)  # Its tokens had no text.

    def _record(self, event: Event, now: float) -> None:
        if event.error:
            self.error = f"The stream failed: {str(event.error)[:300]}"
        if meta := event.meta_info:
            if meta.completion_tokens != self.usage.completion_tokens:
                self.arrivals.append(now)
            self.usage = meta
            if isinstance(meta.finish_reason, dict):
                self.finish_reason = meta.finish_reason.get("type")
        self.usage = event.usage or self.usage
        for choice in event.choices or ():
            if choice.has_output:
                self.arrivals.append(now)
            self.finish_reason = choice.finish_reason or self.finish_reason
