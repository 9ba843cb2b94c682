"""`/v1/chat/completions`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from fastapi import APIRouter, Request, Response

from graftwork.api import PieceKind
from graftwork_server.bodies import read_body
from graftwork_server.openai.chat_request import ChatBody, ChatRequest, prepare
from graftwork_server.openai.logprobs import Spelling, chat_logprobs
from graftwork_server.openai.parsing import ChatUpdate, ParsingPlan, ReplyParser
from graftwork_server.openai.reply import Choice, Reply
from graftwork_server.responses import Result, while_connected
from graftwork_server.service import Service

router = APIRouter()

Delta = dict[str, Any]


class _Message:
    """One choice's message, in OpenAI's terms."""

    def __init__(self, plan: ParsingPlan) -> None:
        self.parser = ReplyParser(plan)
        self._held_thoughts: list[str] = []
        self._num_calls = 0

    def deltas(self, update: ChatUpdate, *, hold_thoughts: bool) -> Iterator[Delta]:
        call_ids = iter(update.call_ids)
        for piece in update.pieces:
            if piece.kind is PieceKind.THOUGHT:
                self._held_thoughts.append(piece.text)
                continue
            yield from self._thoughts()
            if piece.kind is PieceKind.TEXT:
                yield {"content": piece.text}
                continue
            call: Delta = {"function": {"arguments": piece.text}}
            if piece.kind is PieceKind.CALL:
                self._num_calls += 1
                function = {"name": piece.text, "arguments": ""}
                call = {"id": next(call_ids), "type": "function", "function": function}
            yield {"tool_calls": [{"index": self._num_calls - 1, **call}]}
        if update.finish_reason or not hold_thoughts:
            yield from self._thoughts()

    def whole(self, update: ChatUpdate) -> Delta:
        message: Delta = {"role": "assistant", "content": None if update.call_ids else ""}
        for delta in self.deltas(update, hold_thoughts=True):
            for call in delta.pop("tool_calls", ()):
                calls = message.setdefault("tool_calls", [])
                if "id" in call:
                    calls.append(call)
                else:
                    calls[-1]["function"]["arguments"] += call["function"]["arguments"]
            message |= {field: (message.get(field) or "") + text for field, text in delta.items()}
        return message

    def _thoughts(self) -> Iterator[Delta]:
        if self._held_thoughts:
            yield {"reasoning_content": "".join(self._held_thoughts)}
            self._held_thoughts.clear()


class ChatReply(Reply):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, request: ChatRequest, service: Service) -> None:
        body, plan = request.body, request.plan
        super().__init__(body, service.options)
        self._spelling = Spelling(plan.tokenizer) if body.logprobs else None
        self._messages: dict[int, _Message] = defaultdict(lambda: _Message(plan))
        self._holds_thoughts = body.stream_reasoning is False
        self._counts_thoughts = plan.reasoning is not None
        self._reasoning_tokens: dict[int, int] = {}

    def whole_choice(self, index: int, result: Result) -> Choice:
        update = self._take(index, result)
        message = self._messages[index].whole(update)
        logprobs = self._logprobs(result)
        choice = {"index": index, "message": message, "logprobs": logprobs, **_ending(update)}
        return choice | self._extras(index, result, is_first=True)

    def chunk_choices(self, index: int, chunk: Result, is_first: bool) -> Iterator[Choice]:
        update = self._take(index, chunk)
        if is_first:
            yield _choice(index, {"role": "assistant", "content": ""})
        logprobs = self._logprobs(chunk)
        extras = self._extras(index, chunk, is_first)
        last = {"hidden_states": extras.pop("hidden_states")} if "hidden_states" in extras else {}
        deltas = self._messages[index].deltas(update, hold_thoughts=self._holds_thoughts)
        first = next(deltas, None)
        if first or extras or (logprobs and logprobs["content"]):
            yield _choice(index, first or {"content": ""}, logprobs) | extras
        yield from (_choice(index, delta) for delta in deltas)
        if update.finish_reason:
            yield _choice(index, last) | _ending(update)

    def usage(self, metas: Mapping[int, Any]) -> dict[str, Any]:
        usage = super().usage(metas)
        if self._counts_thoughts:
            # At the top for SGLang's clients, and in the details for OpenAI's.
            count = {"reasoning_tokens": sum(self._reasoning_tokens[index] for index in metas)}
            usage |= count | {"completion_tokens_details": count}
        return usage

    def _take(self, index: int, result: Result) -> ChatUpdate:
        update = self._messages[index].parser.take(result)
        self._reasoning_tokens[index] = update.reasoning_tokens
        return update

    def _extras(self, index: int, result: Result, is_first: bool) -> Choice:
        extras = self.extras(index, result, is_first)
        if self.has_token_ids:
            extras["response_token_ids"] = extras["token_ids"]  # SGLang's name, in chat.
        return extras

    def _logprobs(self, result: Result) -> dict[str, Any] | None:
        return chat_logprobs(self._spelling, result["meta_info"]) if self._spelling else None


def _choice(index: int, delta: Delta, logprobs: object = None) -> Choice:
    return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": None}


def _ending(update: ChatUpdate) -> Choice:
    return {"finish_reason": update.finish_reason, "matched_stop": update.matched_stop}


@router.post("/v1/chat/completions")
async def chat(request: Request) -> Response:
    body = await read_body(request, ChatBody)
    return await while_connected(request.receive, _chat(Service.of(request), body))


async def _chat(service: Service, body: ChatBody) -> Response:
    request = await prepare(service, body)
    return await ChatReply(request, service).respond(await request.generate(service))
