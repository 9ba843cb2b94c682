"""`log_requests`: a line of JSON in the log when a request starts, and one when it ends."""

from collections.abc import Iterator
from dataclasses import dataclass

from graftwork.api import Provider, hookimpl, option


@dataclass(frozen=True)
class LogOptions:
    """Request logs."""

    log_requests: bool = option(False, "Log each request's start and end, whatever the log level.")
    log_requests_level: int = option(
        2,
        "0 logs ids and counts, 1 adds parameters, 2 adds both ends of each text, 3 all of it.",
        minimum=0,
        maximum=3,
    )


@hookimpl
def graftwork_observers() -> Iterator[Provider]:
    yield Provider(
        "logs",
        "graftwork_telemetry_logs.observer:RequestLog",
        summary="Logs each request, with its rid.",
        options=LogOptions,
        selected_by="log_requests",
    )
