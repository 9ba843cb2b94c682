"""The figures of a run. Those that SGLang's benchmark also gives have its names."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from graftwork_commands_bench.streams import Trace

VERSION = 1

Report = dict[str, Any]

PERCENTILES = {"median": 50, "p90": 90, "p95": 95, "p99": 99, "max": 100}
LATENCIES = {
    "ttft": "Time to first token",
    "itl": "Time between tokens",
    "tpot": "Time per output token",
    "e2e_latency": "Whole request",
}
TOTALS = {
    "completed": "Completed requests",
    "failed": "Failed requests",
    "duration": "Duration (s)",
    "total_input_tokens": "Input tokens",
    "cached_tokens": "  of those, cached",
    "total_output_tokens": "Output tokens",
    "request_throughput": "Requests a second",
    "input_throughput": "Input tokens a second",
    "output_throughput": "Output tokens a second",
    "concurrency": "Mean concurrency",
    "max_concurrent_requests": "Peak concurrency",
}


def throughput(duration: float, requests: int, inputs: int | None, outputs: int) -> Report:
    return {
        "duration": duration,
        "completed": requests,
        "total_input_tokens": inputs,
        "total_output_tokens": outputs,
        "request_throughput": requests / duration,
        "input_throughput": None if inputs is None else inputs / duration,
        "output_throughput": outputs / duration,
    }


def summarize(traces: Sequence[Trace]) -> Report:
    """A failed request adds to the duration and to nothing else."""
    good = [trace for trace in traces if not trace.error]
    duration = max(trace.ended for trace in traces) - min(trace.sent for trace in traces)
    counted = all(trace.usage.completion_tokens is not None for trace in good)
    inputs = sum(trace.usage.prompt_tokens or 0 for trace in good) if counted else None
    changes = sorted(change for t in good for change in ((t.sent, 1), (t.ended, -1)))
    report = throughput(duration, len(good), inputs, sum(trace.output_tokens for trace in good))
    report |= {
        "failed": len(traces) - len(good),
        "errors": dict(Counter(trace.error for trace in traces if trace.error).most_common(5)),
        "tokens_counted_by": "server" if counted else "chunks",
        "concurrency": sum(trace.ended - trace.sent for trace in good) / duration,
        "max_concurrent_requests": max(accumulate(step for _, step in changes), default=0),
    }
    report |= _spread("ttft", [trace.arrivals[0] - trace.sent for trace in good])
    report |= _spread("itl", [b - a for trace in good for a, b in pairwise(trace.arrivals)])
    several = [trace for trace in good if trace.output_tokens > 1]
    report |= _spread("tpot", [(t.ended - t.arrivals[0]) / (t.output_tokens - 1) for t in several])
    return report | _spread("e2e_latency", [trace.ended - trace.sent for trace in good])


def _spread(name: str, seconds: list[float]) -> Report:
    keys = [f"{statistic}_{name}_ms" for statistic in ("mean", *PERCENTILES)]
    if not seconds:
        return dict.fromkeys(keys)
    values = np.array(seconds) * 1000
    figures = values.mean(), *np.percentile(values, list(PERCENTILES.values()))
    return dict(zip(keys, map(float, figures), strict=True))


def as_table(report: Report) -> str:
    lines = [f"{label:<24}{_cell(report[key])}" for key, label in TOTALS.items() if key in report]
    if "mean_ttft_ms" in report:
        statistics = ("mean", *PERCENTILES)
        lines += ["", f"{'Milliseconds':<24}" + "".join(f"{name:>12}" for name in statistics)]
        for name, label in LATENCIES.items():
            cells = (_cell(report[f"{statistic}_{name}_ms"]) for statistic in statistics)
            lines.append(f"{label:<24}{''.join(cells)}")
    if report.get("tokens_counted_by") == "chunks":
        lines += ["", "The server sent no usage, so each chunk counts as one token."]
    return "\n".join(lines)


def _cell(value: float | None) -> str:
    text = "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:,.2f}"
    return f"{text:>12}"
