"""The engine for thinking that stands between two markers, ahead of the answer."""

# ruff: noqa: RUF001 (some markers are spelt with full-width bars)

import re
from dataclasses import dataclass
from functools import partial

from graftwork.api import ParserContext, ParserStream, PieceKind, ReasoningParser, Thinking
from graftwork_text_parsers.reader import Reading, ReadingStream

_TURN = re.compile(
    r"<\|(?:im_start|start|BOT)\|>assistant|<\|assistant\|>|<｜Assistant｜>|\]~b\]ai"
    r"|<\|im_assistant\|>assistant<\|im_middle\|>|assistant<\|end_header_id\|>"
)
"""What opens the model's turn. Fine-tunes mix these freely with the markers for thinking."""


@dataclass(frozen=True)
class ReasoningFormat:
    models: str
    start: str = "<think>"
    end: str = "</think>"
    answer: str = ""
    always: bool = False
    """The template opens the thinking, so a reply whose prompt is unknown begins within it."""


class TableReasoningParser(ReasoningParser):
    def __init__(self, row: ReasoningFormat, context: ParserContext) -> None:
        super().__init__(context)
        self._row = row
        self.start_marker, self.end_marker, self.answer_marker = row.start, row.end, row.answer

    def state_after(self, prompt: str) -> Thinking:
        row = self._row
        if not prompt:
            return Thinking.OPEN if row.always else Thinking.POSSIBLE
        # Only the model's own turn counts: a user may write these markers too.
        turn = prompt
        if opening := _last_turn(prompt):
            turn = prompt[opening:].strip()
            if turn.startswith(row.start):
                return Thinking.CLOSED if row.end in turn else Thinking.OPEN
            if turn and not turn.endswith(row.start):
                return Thinking.CLOSED if _is_prefilled(turn, row) else Thinking.POSSIBLE
        if turn.rstrip().endswith(row.start):
            return Thinking.OPEN
        return Thinking.CLOSED if turn.rstrip().endswith(row.end) else Thinking.POSSIBLE

    def open(self, state: Thinking) -> ParserStream:
        return _ThinkingStream(self._row, state)


def _last_turn(prompt: str) -> int:
    """Where the model's last turn begins, or 0."""
    return max((match.end() for match in _TURN.finditer(prompt)), default=0)


def _is_prefilled(turn: str, row: ReasoningFormat) -> bool:
    """Not so if the turn has ended, as when a template adds nothing after a tool's output."""
    return turn.endswith(row.end) or "<｜end▁of▁sentence｜>" not in turn


class _ThinkingStream(ReadingStream):
    def __init__(self, row: ReasoningFormat, state: Thinking) -> None:
        super().__init__()
        self._row, self._state = row, state

    def parse(self) -> Reading[None]:
        reader, row = self.reader, self._row
        opened = self._state is not Thinking.CLOSED and (yield from reader.accept(row.start))
        if opened or self._state is Thinking.OPEN:
            yield from reader.skip_space()
            if (yield from reader.until([row.end], partial(self.emit_trimmed, PieceKind.THOUGHT))):
                reader.take(len(row.end))
            yield from reader.skip_space()
        if row.answer:
            yield from reader.accept(row.answer)
        yield from reader.until((), partial(self.emit, PieceKind.TEXT))
