"""Turns requests and the loop's figures into SGLang's metrics."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from graftwork.api import LoopFigures, Observer, ObserverContext, RequestRecord
from graftwork_telemetry_prometheus.labels import LabelSets
from graftwork_telemetry_prometheus.options import MetricsOptions
from graftwork_telemetry_prometheus.peers import Peers
from graftwork_telemetry_prometheus.tally import Labels, Tally, summed

FIRST_TOKEN = "time_to_first_token_seconds"
INTER_TOKEN = "inter_token_latency_seconds"
END_TO_END = "e2e_request_latency_seconds"
QUEUE_TIME = "queue_time_seconds"
CACHED_TOKENS = "cached_tokens_total"

_TALLIED = {
    "prompt_tokens_total": "Prompt tokens of the requests that have ended.",
    "generation_tokens_total": "Generated tokens of the requests that have ended.",
    CACHED_TOKENS: "Prompt tokens that came from the prefix cache.",
    "num_requests_total": "Requests that have ended, in any way.",
    "num_aborted_requests_total": "Requests that were aborted, or whose client left.",
    "num_failed_requests_total": "Requests that were taken and then ended with an error.",
    FIRST_TOKEN: "From a request's arrival to its first token.",
    INTER_TOKEN: "The time for each later token.",
    END_TO_END: "From a request's arrival to its end, unless it was aborted or failed.",
    QUEUE_TIME: "From reaching the scheduler to the first step.",
}
_RANKS = {"tp_rank": "0", "pp_rank": "0", "moe_ep_rank": "0"}
_NO_FIGURES = LoopFigures(), 0


def _ladder(low: float, high: float) -> list[float]:
    rungs = (float(f"{digit}e{power}") for power in range(-3, 4) for digit in (1, 2, 4, 6, 8))
    return [rung for rung in rungs if low <= rung <= high]


class Metrics(Observer, Collector):
    """Also a collector, which an application can register with its own Prometheus registry."""

    def __init__(self, context: ObserverContext) -> None:
        super().__init__(context)
        options: MetricsOptions = context.options
        self._edges: dict[str, Sequence[float]] = {
            FIRST_TOKEN: options.bucket_time_to_first_token or _ladder(0.01, 400),
            INTER_TOKEN: options.bucket_inter_token_latency or _ladder(0.001, 8),
            END_TO_END: options.bucket_e2e_request_latency or _ladder(0.1, 4000),
            QUEUE_TIME: _ladder(0.001, 4000),
        }
        self._tally = Tally(self._edges)
        self._label_sets = LabelSets(options)
        self._labels: dict[RequestRecord, Labels] = {}
        self._figures: dict[int | None, tuple[LoopFigures, int]] = {}
        """By replica, with the retractions since its report before. Replaced, never changed."""
        directory = context.directory
        self._peers = Peers(directory, context.worker, self._tally.rows) if directory else None

    def request_started(self, request: RequestRecord) -> None:
        is_streaming = "true" if request.is_streamed else "false"
        self._labels[request] = (is_streaming, *self._label_sets.values(request.metadata))

    def first_token(self, request: RequestRecord) -> None:
        assert request.first_token_at is not None
        waited = request.first_token_at - request.received_at
        self._tally.observe(FIRST_TOKEN, self._labels[request], waited)
        self._observe_queue_time(request)

    def later_tokens(self, request: RequestRecord, count: int, seconds: float) -> None:
        self._tally.observe(INTER_TOKEN, self._labels[request], seconds / count, count)

    def request_ended(self, request: RequestRecord) -> None:
        assert request.finish_reason is not None
        assert request.ended_at is not None
        labels, how = self._labels.pop(request), request.finish_reason["type"]
        for name, amount in (
            ("prompt_tokens_total", len(request.prompt_ids) if request.prefills else 0),
            ("generation_tokens_total", len(request.output_ids)),
            ("num_requests_total", 1),
            ("num_aborted_requests_total", how == "abort"),
            ("num_failed_requests_total", how == "error"),
        ):
            self._tally.count(name, labels, amount)
        for source, amount in (request.cached_details or {"device": request.cached_tokens}).items():
            self._tally.count(CACHED_TOKENS, (*labels, source), amount)
        if how not in ("abort", "error"):
            self._tally.observe(END_TO_END, labels, request.ended_at - request.received_at)
        if request.first_token_at is None:
            self._observe_queue_time(request)

    def loop_reported(self, figures: LoopFigures) -> None:
        before, _ = self._figures.get(figures.dp_rank, _NO_FIGURES)
        recent = figures.num_retractions - before.num_retractions
        self._figures = self._figures | {figures.dp_rank: (figures, recent)}

    def close(self) -> None:
        if self._peers:
            self._peers.close()

    def render(self) -> bytes:
        """Prometheus' text format. It waits for the other workers, so call it in a thread."""
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        role = self.context.role or "unified"
        engine = {"model_name": self.context.served_model_name, "engine_type": role}
        totals = summed([*self._tally.rows(), *(self._peers.rows() if self._peers else ())])
        for name in _TALLIED:
            yield self._tallied(name, engine, totals.get(name, {}))
        yield from self._of_the_loop(engine | _RANKS)

    def _observe_queue_time(self, request: RequestRecord) -> None:
        if request.enqueued and request.prefills:
            # The times of a replica on another node are estimates.
            waited = max(request.prefills[0][0] - request.enqueued[1], 0)
            self._tally.observe(QUEUE_TIME, tuple(_replica(request.dp_rank).values()), waited)

    def _tallied(
        self, name: str, fixed: Mapping[str, str], series: Mapping[Labels, list[float]]
    ) -> Metric:
        varying: Labels = ("is_streaming", *self._label_sets.names)
        if name == QUEUE_TIME:
            fixed, varying = {**fixed, **_RANKS}, ("dp_rank",) if any(series) else ()
        elif name == CACHED_TOKENS:
            varying = (*varying, "cache_source")
        title, names = (f"sglang:{name}", _TALLIED[name]), [*fixed, *varying]
        if name not in self._edges:
            counter = CounterMetricFamily(*title, labels=names)
            for labels, (total,) in series.items():
                counter.add_metric([*fixed.values(), *labels], total)
            return counter
        histogram = HistogramMetricFamily(*title, labels=names)
        edges = [*map(floatToGoString, self._edges[name]), "+Inf"]
        for labels, (*counts, total) in series.items():
            buckets = list(zip(edges, accumulate(counts), strict=True))
            histogram.add_metric([*fixed.values(), *labels], buckets, total)
        return histogram

    def _of_the_loop(self, labels: Mapping[str, str]) -> Iterator[Metric]:
        """Every worker is sent the same figures, so these are not summed."""
        families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
        for now, recent_retractions in self._figures.values() or [_NO_FIGURES]:
            its = {**labels, **_replica(now.dp_rank)}
            for name, meaning, value in _readings(now, recent_retractions):
                kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                family = families.setdefault(name, kind(f"sglang:{name}", meaning, labels=[*its]))
                family.add_metric(list(its.values()), value)
        yield from families.values()


def _replica(dp_rank: int | None) -> dict[str, str]:
    return {} if dp_rank is None else {"dp_rank": str(dp_rank)}


def _readings(now: LoopFigures, recent_retractions: int) -> Iterator[tuple[str, str, float]]:
    yield from (
        ("num_running_reqs", "Requests that are running.", now.num_running_reqs),
        ("num_queue_reqs", "Requests that are waiting.", now.num_waiting_reqs),
        ("gen_throughput", "Generated tokens a second.", now.gen_throughput),
        ("cache_hit_rate", "The cached share of the latest prompts.", now.cache_hit_rate),
        ("num_used_tokens", "Tokens of KV that requests hold.", now.num_used_tokens),
        ("token_usage", "The share of the KV pool that requests hold.", now.token_usage),
        ("num_retracted_reqs", "Retractions just now.", recent_retractions),
        ("spec_accept_length", "Mean tokens from a step with drafts.", now.spec_accept_length),
        ("num_retracted_requests_total", "All retractions.", now.num_retractions),
    )
    if now.dp_rank is not None:
        yield (
            "replica_up",
            "1 while the replica serves, and 0 once it has stopped.",
            not now.is_lost,
        )
