"""Reads the engine's text as thinking, an answer and tool calls."""

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain

from graftwork.api import Piece, PieceKind, ReasoningParser, Thinking, Tokenizer
from graftwork_server.openai.tools import ToolUse
from graftwork_server.responses import Result


@dataclass(frozen=True, kw_only=True)
class ChatUpdate:
    """What a reply has gained. The counts of tokens are running totals."""

    pieces: Sequence[Piece]
    call_ids: Sequence[str]
    """One for each of the pieces that starts a call."""
    finish_reason: str | None
    """In the last update: `stop`, `tool_calls`, `length` or `abort`."""
    matched_stop: str | int | None
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int


@dataclass(frozen=True, kw_only=True)
class ParsingPlan:
    """How the replies to one request are read."""

    tokenizer: Tokenizer
    reasoning: ReasoningParser | None
    thinking: Thinking
    separates: bool
    tool_use: ToolUse | None
    earlier_calls: int
    marker_ids: Collection[int]
    """If there are any, the engine keeps all special tokens, and the others are dropped here."""
    keeps_stop: bool


def special_ids_in(
    tokenizer: Tokenizer, reasoning: ReasoningParser | None, tool_use: ToolUse | None
) -> frozenset[int]:
    """The tokens that these parsers must see, and that decoding would skip."""
    markers = list(tool_use.parser.markers) if tool_use else []
    if reasoning:
        markers += [reasoning.start_marker, reasoning.end_marker, reasoning.answer_marker]
    ids = tokenizer.encode(markers, add_special_tokens=False) if markers else ()
    return frozenset(id_ for id_ in set(chain(*ids)) if _skipped_text(tokenizer, id_))


def _skipped_text(tokenizer: Tokenizer, token_id: int) -> str:
    if tokenizer.decode([token_id]):
        return ""
    return tokenizer.decode([token_id], skip_special_tokens=False).strip()


class ReplyParser:
    """For one choice. Takes its whole result, or each of its deltas."""

    def __init__(self, plan: ParsingPlan) -> None:
        self._plan = plan
        self._thoughts = plan.reasoning.open(plan.thinking) if plan.reasoning else None
        self._calls = plan.tool_use.open() if plan.tool_use else None
        self._strays: deque[str] = deque()
        self._unshown = ""
        self._num_calls = 0

    def take(self, result: Result) -> ChatUpdate:
        meta = result["meta_info"]
        ending = meta["finish_reason"] or {}
        text = self._without_strays(result) if self._plan.marker_ids else result["text"]
        pieces = [Piece(PieceKind.TEXT, text)] if text else []
        shown = ""
        if self._thoughts:
            separated = self._thoughts.push(text, final=bool(ending))
            if self._plan.separates:
                pieces = separated
            elif self._calls:
                shown = self._ahead_of_answer(text, separated, final=bool(ending))
                pieces = [piece for piece in separated if piece.kind is PieceKind.TEXT]
        if self._calls:
            answer = "".join(piece.text for piece in pieces if piece.kind is PieceKind.TEXT)
            pieces = [piece for piece in pieces if piece.kind is not PieceKind.TEXT]
            pieces += self._calls.push(answer, final=bool(ending))
        if shown:
            pieces.insert(0, Piece(PieceKind.TEXT, shown))
        call_ids = [self._next_id(piece.text) for piece in pieces if piece.kind is PieceKind.CALL]
        ends_in_calls = self._num_calls and ending.get("type") == "stop"
        return ChatUpdate(
            pieces=pieces,
            call_ids=call_ids,
            finish_reason="tool_calls" if ends_in_calls else ending.get("type"),
            matched_stop=None if ends_in_calls else ending.get("matched"),
            prompt_tokens=meta["prompt_tokens"],
            cached_tokens=meta["cached_tokens"],
            completion_tokens=meta["completion_tokens"],
            reasoning_tokens=meta["reasoning_tokens"],
        )

    def _ahead_of_answer(self, text: str, separated: list[Piece], *, final: bool) -> str:
        """The thinking and its markers as written, as far as they are known to be no answer."""
        written = self._unshown + text
        if answer := "".join(piece.text for piece in separated if piece.kind is PieceKind.TEXT):
            shown, _, self._unshown = written.rpartition(answer)
        elif final:
            shown, self._unshown = written, ""
        else:
            thoughts = "".join(piece.text for piece in separated)
            end = written.find(thoughts) + len(thoughts) if thoughts in written else 0
            shown, self._unshown = written[:end], written[end:]
        return shown

    def _next_id(self, name: str) -> str:
        assert self._plan.tool_use
        index = self._plan.earlier_calls + self._num_calls
        self._num_calls += 1
        return self._plan.tool_use.parser.call_id(name, index)

    def _without_strays(self, result: Result) -> str:
        plan, ids = self._plan, result["output_ids"]
        matched = (result["meta_info"]["finish_reason"] or {}).get("matched")
        if isinstance(matched, int) and not plan.keeps_stop:
            ids = ids[:-1]
        spelt = {id_: _skipped_text(plan.tokenizer, id_) for id_ in {*ids} - {*plan.marker_ids}}
        self._strays.extend(spelt[id_] for id_ in ids if spelt.get(id_))
        text, start, kept = result["text"], 0, []
        # A token's text may come later than its id, when it is held back as a possible stop.
        while self._strays and (found := text.find(self._strays[0], start)) >= 0:
            kept.append(text[start:found])
            start = found + len(self._strays.popleft())
        return "".join([*kept, text[start:]])
