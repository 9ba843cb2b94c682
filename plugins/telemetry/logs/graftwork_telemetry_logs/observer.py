"""Writes the lines. Whatever a client sent stays inside one JSON string on one line."""

import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from graftwork.api import Observer, ObserverContext, RequestRecord

logger = logging.getLogger("graftwork.requests")

PARAMETERS, EXCERPTS, EVERYTHING = 1, 2, 3
END_TOKENS = 256
"""How much of each end of a long text an excerpt keeps."""
MAX_VALUE_CHARS = 2048


class RequestLog(Observer):
    def __init__(self, context: ObserverContext) -> None:
        super().__init__(context)
        self._level: int = context.options.log_requests_level
        logger.setLevel(logging.INFO)

    def request_started(self, request: RequestRecord) -> None:
        fields = {
            "rid": request.rid,
            "prompt_tokens": len(request.prompt_ids),
            "stream": request.is_streamed,
        }
        if self._level >= PARAMETERS:
            fields["sampling_params"] = self._bounded(request.sampling_params)
        if self._level >= EXCERPTS:
            fields["prompt"] = self._text(request.prompt_ids)
        logger.info("Receive: %s", _one_line(fields))

    def request_ended(self, request: RequestRecord) -> None:
        assert request.finish_reason is not None
        assert request.ended_at is not None
        reason = request.finish_reason
        fields = {
            "rid": request.rid,
            # The rest of it may quote a stop string.
            "finish_reason": reason if self._level >= PARAMETERS else {"type": reason["type"]},
            "prompt_tokens": len(request.prompt_ids),
            "completion_tokens": len(request.output_ids),
            "cached_tokens": request.cached_tokens,
            "e2e_latency": round(request.ended_at - request.received_at, 6),
        }
        if self._level >= EXCERPTS:
            fields["output"] = self._text(request.output_ids)
        logger.info("Finish: %s", _one_line(fields))

    def _text(self, ids: Sequence[int]) -> str:
        if self._level < EVERYTHING and len(ids) > 2 * END_TOKENS:
            return f"{self._text(ids[:END_TOKENS])} ... {self._text(ids[-END_TOKENS:])}"
        if tokenizer := self.context.tokenizer:
            return tokenizer.decode(list(ids), skip_special_tokens=False)
        return " ".join(map(str, ids))

    def _bounded(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """A schema or a table of biases can be as long as a prompt."""
        bounded = {}
        for name, value in params.items():
            text = json.dumps(value, ensure_ascii=False, skipkeys=True, default=str)
            fits = self._level >= EVERYTHING or len(text) <= MAX_VALUE_CHARS
            bounded[name] = json.loads(text) if fits else f"{text[:MAX_VALUE_CHARS]} ..."
        return bounded


def _one_line(fields: Mapping[str, Any]) -> str:
    """JSON leaves bare some characters that break a line or steer a terminal."""
    line = json.dumps(fields, ensure_ascii=False)
    if line.isprintable():
        return line
    return line.translate({ord(c): json.dumps(c)[1:-1] for c in set(line) if not c.isprintable()})
