"""The envelope round the choices, whole or streamed, and its count of tokens."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any, ClassVar

from fastapi import Response

from graftwork_server.openai.common import OpenAIBody, StreamOptions
from graftwork_server.options import ServerOptions
from graftwork_server.responses import EventStream, Json, Result, ResultStream

Choice = dict[str, Any]


class Reply(ABC):
    """Answers one request. A subclass says what its route's choices look like."""

    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: OpenAIBody, options: ServerOptions) -> None:
        self._body = body
        self._report_cache = options.enable_cache_report
        self.has_token_ids = body.wants_token_ids(options)
        self._last_states: dict[int, list[float]] = {}

    @abstractmethod
    def whole_choice(self, index: int, result: Result) -> Choice: ...

    @abstractmethod
    def chunk_choices(self, index: int, chunk: Result, is_first: bool) -> Iterable[Choice]:
        """The choices, one to an event, that carry a delta from the engine."""

    def extras(self, index: int, result: Result, is_first: bool) -> Choice:
        """The fields that a choice has only on request."""
        extras = {}
        if self.has_token_ids:
            extras["token_ids"] = result["output_ids"]
        if is_first and (prompt_ids := result["meta_info"].get("prompt_token_ids")):
            extras["prompt_token_ids"] = prompt_ids
        if self._body.return_hidden_states:
            if states := result["meta_info"].get("hidden_states"):
                # The first item holds one state for each token of the prompt.
                is_prompt = is_first and len(states) == 1
                self._last_states[index] = states[-1][-1] if is_prompt else states[-1]
            if result["meta_info"]["finish_reason"]:
                extras["hidden_states"] = self._last_states.pop(index, [])
        return extras

    async def respond(self, output: Any) -> Response:
        """`output` is what `Engine.async_generate` gave."""
        if self._body.stream:
            return EventStream(output, self._events(output))
        results = output if isinstance(output, list) else [output]
        # Spelling out many logprobs takes long enough to hold up other clients.
        return await asyncio.to_thread(self._whole, results)

    def _whole(self, results: list[Result]) -> Response:
        choices = [self.whole_choice(index, result) for index, result in enumerate(results)]
        usage = self.usage(dict(enumerate(result["meta_info"] for result in results)))
        head = self._head(self.whole_object, results[0])
        return Json({**head, "choices": choices, "usage": usage})

    async def _events(self, chunks: ResultStream) -> AsyncIterator[object]:
        options = self._body.stream_options or StreamOptions()
        head: dict[str, Any] = {}
        latest: dict[int, Any] = {}
        async for chunk in chunks:
            head = head or self._head(self.chunk_object, chunk)
            index, meta = chunk.get("index", 0), chunk["meta_info"]
            for choice in self.chunk_choices(index, chunk, index not in latest):
                usage = self.usage({index: meta}) if options.continuous_usage_stats else None
                yield {**head, "choices": [choice], "usage": usage}
            latest[index] = meta
        if options.include_usage:
            yield {**head, "choices": [], "usage": self.usage(latest)}

    def _head(self, kind: str, first: Result) -> dict[str, Any]:
        return {
            "id": first["meta_info"]["id"],
            "object": kind,
            "created": int(time.time()),
            "model": self._body.model or "default",
        }

    def usage(self, metas: Mapping[int, Any]) -> dict[str, Any]:
        """From each choice's `meta_info`, by index. A prompt counts once, whatever `n` is."""
        prompts = {index // self._body.num_samples: metas[index] for index in sorted(metas)[::-1]}
        prompt_tokens = sum(meta["prompt_tokens"] for meta in prompts.values())
        completion_tokens = sum(meta["completion_tokens"] for meta in metas.values())
        cached = sum(meta["cached_tokens"] for meta in prompts.values()) * self._report_cache
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached} if cached else None,
        }


def ending(result: Result) -> dict[str, Any]:
    """The fields of a choice that say why it has ended, if it has."""
    reason = result["meta_info"]["finish_reason"] or {}
    return {"finish_reason": reason.get("type"), "matched_stop": reason.get("matched")}
