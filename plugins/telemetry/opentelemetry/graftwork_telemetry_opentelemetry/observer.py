"""Builds and exports spans on threads of their own, so that a dead collector slows nothing."""

import logging
import os
import queue
import threading
from urllib.parse import urlsplit

from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from graftwork.api import Observer, ObserverContext, RequestRecord
from graftwork_telemetry_opentelemetry.spans import write_spans

logger = logging.getLogger("graftwork")

MAX_PENDING_REQUESTS = 4096
MAX_PENDING_SPANS = 16384
FLUSH_SECONDS = 2.0


class Traces(Observer):
    """It has a tracer provider of its own, and leaves the application's alone."""

    def __init__(self, context: ObserverContext) -> None:
        super().__init__(context)
        resource = Resource.create({SERVICE_NAME: context.options.otlp_service_name})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        room = None if "OTEL_BSP_MAX_QUEUE_SIZE" in os.environ else MAX_PENDING_SPANS
        exporter = _exporter(context.options.url)
        self._provider.add_span_processor(BatchSpanProcessor(exporter, max_queue_size=room))
        self._ended: queue.SimpleQueue[RequestRecord | None] = queue.SimpleQueue()
        self._has_dropped = False
        self._thread = threading.Thread(target=self._write, name="graftwork-traces", daemon=True)
        self._thread.start()

    def request_ended(self, request: RequestRecord) -> None:
        if self._ended.qsize() < MAX_PENDING_REQUESTS:
            self._ended.put(request)
        elif not self._has_dropped:
            self._has_dropped = True
            logger.warning("Requests end too fast to trace them all. Set OTEL_TRACES_SAMPLER.")

    def close(self) -> None:
        self._ended.put(None)
        self._thread.join(FLUSH_SECONDS)

    def _write(self) -> None:
        tracer = self._provider.get_tracer("graftwork")
        for request in iter(self._ended.get, None):
            try:
                write_spans(tracer, request, self.context)
            except Exception:
                logger.exception("The request %r can't be traced.", request.rid)
        self._provider.shutdown()


def _exporter(url: str) -> SpanExporter:
    """Only the one in use is imported: gRPC is large."""
    has_path = bool(urlsplit(url).path.strip("/"))
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get(
        "OTEL_EXPORTER_OTLP_PROTOCOL"
    )
    if has_path or protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

        return http.OTLPSpanExporter(url if has_path else f"{url.rstrip('/')}/v1/traces")
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

    return grpc.OTLPSpanExporter(url)
