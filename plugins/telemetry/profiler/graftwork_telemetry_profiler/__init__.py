"""Traces of steps, for Perfetto or Chrome."""

from collections.abc import Iterator

from graftwork.api import Provider, hookimpl


@hookimpl
def graftwork_profilers() -> Iterator[Provider]:
    summary = "Ops, kernels and allocations, as a trace that Perfetto opens"
    yield Provider("torch", f"{__name__}.profiler:TorchProfiler", summary=summary)
