"""Lays a request that has ended out as spans, under SGLang's names."""

import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from opentelemetry.context import Context
from opentelemetry.trace import SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from graftwork.api import ObserverContext, RequestRecord

MAX_CHUNK_SPANS = 64
_PARAMETERS = {"max_new_tokens": "max_tokens", "temperature": "temperature", "top_p": "top_p"}


class _Stage(NamedTuple):
    name: str
    start: float
    end: float
    parts: Sequence["_Stage"] = ()


def write_spans(tracer: Tracer, request: RequestRecord, engine: ObserverContext) -> None:
    assert request.finish_reason is not None
    assert request.ended_at is not None
    epoch = time.time_ns() - time.monotonic_ns()

    def clock(monotonic: float) -> int:
        return epoch + round(monotonic * 1e9)

    def write(stage: _Stage, parent: Context) -> None:
        span = tracer.start_span(stage.name, parent, start_time=clock(stage.start))
        for part in stage.parts:
            write(part, set_span_in_context(span))
        span.end(clock(stage.end))

    root = tracer.start_span(
        f"{engine.role or ''} Req {request.rid[:8]}",
        TraceContextTextMapPropagator().extract(request.headers, Context()),
        SpanKind.SERVER,
        _attributes(request, engine.served_model_name),
        start_time=clock(request.received_at),
    )
    if root.is_recording():
        for process in _processes(request, request.ended_at):
            write(process, set_span_in_context(root))
    if request.finish_reason["type"] == "error":
        root.set_status(StatusCode.ERROR)
    root.end(clock(request.ended_at))


def _processes(request: RequestRecord, end: float) -> Iterator[_Stage]:
    """Where SGLang has renamed a stage, the new name holds the old one."""
    sent = request.submitted_at, request.enqueued[0] if request.enqueued else end
    stages = [
        _Stage("tokenize", request.received_at, request.submitted_at),
        _Stage("api_server_dispatch", *sent, [_Stage("dispatch", *sent)]),
    ]
    yield _Stage("Tokenizer", request.received_at, end, stages)
    if not request.enqueued:
        return
    steps = request.prefills
    stages = [
        _Stage("request_process", *request.enqueued),
        _Stage("prefill_waiting", request.enqueued[1], steps[0][0] if steps else end),
    ]
    if steps:
        chunks = [_Stage("chunked_prefill", *step) for step in steps[:MAX_CHUNK_SPANS]]
        whole = steps[0][0], steps[-1][1]
        stages.append(_Stage("prefill_forward", *whole, chunks if len(steps) > 1 else ()))
        if request.first_token_at is not None:
            decoding = whole[1], end
            stages.append(_Stage("decode_forward", *decoding, [_Stage("decode_loop", *decoding)]))
    yield _Stage("Scheduler", request.enqueued[0], end, stages)


def _attributes(request: RequestRecord, model_name: str) -> dict[str, Any]:
    """Counts and times. Neither the prompt nor the output leaves the server."""
    assert request.finish_reason is not None
    attributes = {
        "rid": request.rid,
        "gen_ai.request.id": request.rid,
        "gen_ai.response.model": model_name,
        "gen_ai.response.finish_reasons": [request.finish_reason["type"]],
        "gen_ai.usage.prompt_tokens": len(request.prompt_ids),
        "gen_ai.usage.completion_tokens": len(request.output_ids),
        "gen_ai.usage.cached_tokens": request.cached_tokens,
    }
    for name, moment in (
        ("time_to_first_token", request.first_token_at),
        ("e2e", request.ended_at),
    ):
        if moment is not None:
            attributes[f"gen_ai.latency.{name}"] = moment - request.received_at
    for ours, theirs in _PARAMETERS.items():
        if ours in request.sampling_params:
            attributes[f"gen_ai.request.{theirs}"] = request.sampling_params[ours]
    return attributes
