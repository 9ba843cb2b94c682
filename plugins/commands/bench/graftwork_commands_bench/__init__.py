"""`graftwork bench`: the latency and throughput of a server, or of the engine alone."""

from collections.abc import Iterator

from graftwork.api import Provider, hookimpl
from graftwork_commands_bench.options import BenchOptions


@hookimpl
def graftwork_commands() -> Iterator[Provider]:
    yield Provider(
        "bench",
        "graftwork_commands_bench.command:Bench",
        summary="Measure a server at --url, or the offline throughput of --model.",
        options=BenchOptions,
    )
