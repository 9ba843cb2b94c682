"""A trace of each request, sent to an OpenTelemetry collector."""

from collections.abc import Iterator
from dataclasses import dataclass
from urllib.parse import urlsplit

from graftwork.api import ConfigurationError, Provider, hookimpl, option


@dataclass(frozen=True)
class TraceOptions:
    """OpenTelemetry traces."""

    enable_trace: bool = option(False, "Send a trace of each request over OTLP.")
    otlp_traces_endpoint: str = option(
        "localhost:4317",
        "The collector: host:port for gRPC, or a URL that ends in /v1/traces for HTTP.",
        aliases=("oltp_traces_endpoint",),
    )
    otlp_service_name: str = option("sglang", "The service that the traces belong to.")

    def __post_init__(self) -> None:
        try:
            parts = urlsplit(self.url)
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid:
            raise ConfigurationError(
                "otlp_traces_endpoint must be host:port, or a URL with http or https."
            )

    @property
    def url(self) -> str:
        endpoint = self.otlp_traces_endpoint
        return endpoint if "://" in endpoint else f"http://{endpoint}"


@hookimpl
def graftwork_observers() -> Iterator[Provider]:
    yield Provider(
        "opentelemetry",
        "graftwork_telemetry_opentelemetry.observer:Traces",
        summary="Sends a trace of each request over OTLP.",
        options=TraceOptions,
        selected_by="enable_trace",
    )
