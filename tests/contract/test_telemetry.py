import pytest

from graftwork.api.middleware import IncomingRequest
from graftwork.testing.middleware import MiddlewareContract
from graftwork.testing.observers import ObserverContract
from graftwork.testing.profiling import ProfilerContract
from tests.support.telemetry import http_collector


class TestLogs(ObserverContract):
    provider = "logs"


class TestPrometheus(ObserverContract):
    provider = "prometheus"


class TestOpenTelemetry(ObserverContract):
    provider = "opentelemetry"

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def collector(cls):
        with http_collector() as collector:
            cls.options = {"otlp_traces_endpoint": collector.endpoint}
            yield


class TestCustomLabels(MiddlewareContract):
    provider = "custom_labels"
    options = {"tokenizer_metrics_allowed_custom_labels": ["team"], "enable_metrics": True}
    examples = (
        IncomingRequest(prompt="Hi", headers={"x-custom-labels": '{"team": "a", "other": 1}'}),
        IncomingRequest(prompt=[5], metadata={"custom_labels": {"team": "b"}}),
    )


class TestTorchProfiler(ProfilerContract):
    provider = "torch"
