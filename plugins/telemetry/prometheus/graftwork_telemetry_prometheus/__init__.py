"""Prometheus metrics under SGLang's names, served at `/metrics`."""

from collections.abc import Iterator

from graftwork.api import Provider, hookimpl
from graftwork_telemetry_prometheus.options import MetricsOptions


@hookimpl
def graftwork_observers() -> Iterator[Provider]:
    yield Provider(
        "prometheus",
        "graftwork_telemetry_prometheus.observer:Metrics",
        summary="Counts requests, tokens and latencies.",
        options=MetricsOptions,
        selected_by="enable_metrics",
    )


@hookimpl
def graftwork_middleware() -> Iterator[Provider]:
    yield Provider(
        "custom_labels",
        "graftwork_telemetry_prometheus.labels:CustomLabels",
        summary="Reads a request's labels for the metrics from a header.",
        options=MetricsOptions,
        selected_by="tokenizer_metrics_allowed_custom_labels",
    )


@hookimpl
def graftwork_routes() -> Iterator[Provider]:
    yield Provider(
        "metrics",
        "graftwork_telemetry_prometheus.routes:MetricsRoutes",
        summary="/metrics, for Prometheus.",
        options=MetricsOptions,
        selected_by="enable_metrics",
    )
