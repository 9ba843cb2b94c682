"""What reads the telemetry: Prometheus' own parser, and OTLP receivers on loopback."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc
from prometheus_client.parser import text_string_to_metric_families

from tests.support.loopback import QuietHandler, serving


class Scrape:
    def __init__(self, text):
        self.samples = [s for f in text_string_to_metric_families(text) for s in f.samples]

    def find(self, name, **labels):
        named = [sample for sample in self.samples if sample.name == f"sglang:{name}"]
        return [sample for sample in named if labels.items() <= sample.labels.items()]

    def __call__(self, name, **labels):
        return sum(sample.value for sample in self.find(name, **labels))


class Collector(otlp_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans, self.services, self.endpoint = [], set(), None

    def Export(self, request, context=None):
        for group in request.resource_spans:
            self.services.add(attributes(group.resource)["service.name"])
            self.spans += [span for scope in group.scope_spans for span in scope.spans]
        return otlp.ExportTraceServiceResponse()


def attributes(owner):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in owner.attributes}


@contextlib.contextmanager
def grpc_collector():
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(collector, server)
    collector.endpoint = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield collector
    finally:
        server.stop(0).wait()


@contextlib.contextmanager
def http_collector(answer=None):
    """It holds each export until the event `answer`, if there is one, is set."""
    collector = Collector()

    class Handler(QuietHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            if self.path == "/v1/traces":
                collector.Export(otlp.ExportTraceServiceRequest.FromString(body))
            if answer:
                answer.wait(120)
            self.send_response(200)
            self.send_header("content-length", "0")
            self.end_headers()

    with serving(Handler) as server:
        collector.endpoint = f"{server.url}/v1/traces"
        yield collector
