"""Builds a response from a reply's updates, and the events that announce each step."""

import time
import uuid
from collections.abc import Iterator
from itertools import count
from typing import Any

from graftwork.api import Piece, PieceKind
from graftwork_server.api import ChatUpdate

Json = dict[str, Any]

_TOPICS = {
    PieceKind.TEXT: "output_text",
    PieceKind.THOUGHT: "reasoning_text",
    PieceKind.ARGUMENTS: "function_call_arguments",
}


class ResponseBuilder:
    def __init__(self, settings: Json) -> None:
        self._numbers = count()
        self._output: list[Json] = []
        self._item: Json = {}
        self._kind: PieceKind | None = None
        """What the open item takes."""
        self._parts: list[str] = []
        self.response: Json = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output,
            "usage": None,
            **settings,
        }

    def start(self) -> Iterator[Json]:
        for step in ("created", "in_progress"):
            yield self._event(step, response=self.response | {"output": []})

    def take(self, update: ChatUpdate) -> Iterator[Json]:
        call_ids = iter(update.call_ids)
        for piece in update.pieces:
            if piece.kind is not self._kind:
                yield from self._close("completed")
                yield from self._open(piece, call_ids)
            if piece.kind is not PieceKind.CALL:
                self._parts.append(piece.text)
                yield self._text_event(piece.kind, "delta", delta=piece.text)
        if update.finish_reason:
            yield from self._finish(update)

    def fail(self, code: str, message: str) -> Json:
        self.response |= {"status": "failed", "error": {"code": code, "message": message}}
        return self._event("failed", response=self.response)

    def _finish(self, update: ChatUpdate) -> Iterator[Json]:
        status = "completed" if update.finish_reason in ("stop", "tool_calls") else "incomplete"
        yield from self._close(status)
        self.response |= {"status": status, "usage": _usage(update)}
        if update.finish_reason == "length":
            self.response["incomplete_details"] = {"reason": "max_output_tokens"}
        yield self._event(status, response=self.response)

    def _open(self, piece: Piece, call_ids: Iterator[str]) -> Iterator[Json]:
        item: Json = {"id": _new_id("msg"), "type": "message", "role": "assistant", "content": []}
        self._kind = piece.kind
        if piece.kind is PieceKind.THOUGHT:
            item = {"id": _new_id("rs"), "type": "reasoning", "summary": [], "content": []}
        elif piece.kind is PieceKind.CALL:
            call = {"call_id": next(call_ids), "name": piece.text, "arguments": ""}
            item = {"id": _new_id("fc"), "type": "function_call", **call}
            self._kind = PieceKind.ARGUMENTS
        self._item = item | {"status": "in_progress"}
        yield self._event("output_item.added", output_index=len(self._output), item=self._item)
        if piece.kind is not PieceKind.CALL:
            yield self._part_event("added", _part(piece.kind, ""))

    def _close(self, status: str) -> Iterator[Json]:
        if self._kind is None:
            return
        item, text = self._item | {"status": status}, "".join(self._parts)
        if self._kind is PieceKind.ARGUMENTS:
            item["arguments"] = text
            yield self._text_event(self._kind, "done", arguments=text, name=item["name"])
        else:
            item["content"] = [part := _part(self._kind, text)]
            yield self._text_event(self._kind, "done", text=text)
            yield self._part_event("done", part)
        yield self._event("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)
        self._kind, self._parts = None, []

    def _text_event(self, kind: PieceKind, step: str, **fields: Any) -> Json:
        if kind is not PieceKind.ARGUMENTS:
            fields["content_index"] = 0
        if kind is PieceKind.TEXT:
            fields["logprobs"] = []
        return self._item_event(f"{_TOPICS[kind]}.{step}", **fields)

    def _part_event(self, step: str, part: Json) -> Json:
        return self._item_event(f"content_part.{step}", content_index=0, part=part)

    def _item_event(self, kind: str, **fields: Any) -> Json:
        return self._event(kind, item_id=self._item["id"], output_index=len(self._output), **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _part(kind: PieceKind, text: str) -> Json:
    part = {"type": _TOPICS[kind], "text": text}
    return part | {"annotations": []} if kind is PieceKind.TEXT else part


def _usage(update: ChatUpdate) -> Json:
    return {
        "input_tokens": update.prompt_tokens,
        "input_tokens_details": {"cached_tokens": update.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": update.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": update.reasoning_tokens},
        "total_tokens": update.prompt_tokens + update.completion_tokens,
    }


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"
