"""Builds a message from a reply's updates, and the events that announce each step."""

import uuid
from collections.abc import Iterator
from typing import Any

import msgspec

from graftwork.api import EngineError, Piece, PieceKind
from graftwork_server.api import ChatUpdate

Json = dict[str, Any]

_DELTAS = {
    PieceKind.TEXT: ("text_delta", "text"),
    PieceKind.THOUGHT: ("thinking_delta", "thinking"),
    PieceKind.ARGUMENTS: ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class MessageBuilder:
    def __init__(self, model: str, max_tokens: int | None) -> None:
        self._max_tokens = max_tokens
        self._blocks: list[Json] = []
        self._kind: PieceKind | None = None
        """What the open block takes."""
        self._parts: list[str] = []
        self.message: Json = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": self._blocks,
            "stop_reason": None,
            "stop_sequence": None,
        }

    def take(self, update: ChatUpdate) -> Iterator[Json]:
        is_first = "usage" not in self.message
        self.message["usage"] = usage = {
            # Clients add the three kinds of input up.
            "input_tokens": update.prompt_tokens - update.cached_tokens,
            "cache_read_input_tokens": update.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": update.completion_tokens,
        }
        if is_first:
            yield {"type": "message_start", "message": self.message | {"content": []}}
        call_ids = iter(update.call_ids)
        for piece in update.pieces:
            if piece.kind is not self._kind:
                yield from self._close()
                yield self._open(piece, call_ids)
            if piece.kind is not PieceKind.CALL:
                self._parts.append(piece.text)
                kind, field = _DELTAS[piece.kind]
                yield self._event("delta", delta={"type": kind, field: piece.text})
        if update.finish_reason:
            ending = _ending(update, self._max_tokens)
            yield from self._close()
            self.message |= ending
            yield {"type": "message_delta", "delta": ending, "usage": usage}
            yield {"type": "message_stop"}

    def _open(self, piece: Piece, call_ids: Iterator[str]) -> Json:
        block: Json = {"type": "text", "text": ""}
        self._kind = piece.kind
        if piece.kind is PieceKind.THOUGHT:
            block = {"type": "thinking", "thinking": "", "signature": ""}
        elif piece.kind is PieceKind.CALL:
            block = {"type": "tool_use", "id": next(call_ids), "name": piece.text, "input": {}}
            self._kind = PieceKind.ARGUMENTS
        self._blocks.append(block)
        return self._event("start", content_block=dict(block))

    def _close(self) -> Iterator[Json]:
        if self._kind is None:
            return
        block, text = self._blocks[-1], "".join(self._parts)
        if self._kind is PieceKind.ARGUMENTS:
            block["input"] = _input(text)
        else:
            block[block["type"]] = text
        self._kind, self._parts = None, []
        yield self._event("stop")

    def _event(self, step: str, **fields: Any) -> Json:
        return {"type": f"content_block_{step}", "index": len(self._blocks) - 1, **fields}


def _input(arguments: str) -> Json:
    """Must be an object, even if the model's JSON was cut off or malformed."""
    try:
        return msgspec.json.decode(arguments, type=Json)
    except (msgspec.DecodeError, RecursionError):
        return {"arguments": arguments}


def _ending(update: ChatUpdate, max_tokens: int | None) -> Json:
    if update.finish_reason not in _STOP_REASONS:
        # The API has no such stop reason, and any other would pass the reply off as complete.
        raise EngineError("The request was aborted before its reply was complete.")
    if isinstance(update.matched_stop, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": update.matched_stop}
    if update.finish_reason == "length" and update.completion_tokens < (max_tokens or 0):
        return {"stop_reason": "model_context_window_exceeded", "stop_sequence": None}
    return {"stop_reason": _STOP_REASONS[update.finish_reason], "stop_sequence": None}
