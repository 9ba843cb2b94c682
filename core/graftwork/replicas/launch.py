"""Starts the replicas. The rest of the package knows one only as a host with a link."""

from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from graftwork.api import ConfigurationError, EngineError
from graftwork.frontend.hosts import POLL_SECONDS, ProcessHost
from graftwork.registry import Setup
from graftwork.transport.messages import Failed, Ready
from graftwork.transport.sockets import wait_for_any


def start_replica(setup: Setup, directory: Path, dp_rank: int) -> ProcessHost:
    """Returns at once. The link leads to the process that holds the replica's scheduler."""
    return ProcessHost(setup, directory / str(dp_rank), dp_rank)


def wait_until_ready(hosts: Mapping[int, ProcessHost]) -> Ready:
    """What holds for every replica. Raises as soon as any fails, while others may still load."""
    ready: dict[int, Ready] = {}
    while len(ready) < len(hosts):
        wait_for_any((host.link for host in hosts.values()), POLL_SECONDS)
        for rank, host in hosts.items():
            try:
                messages = host.receive(0)
            except EngineError as error:
                messages = [Failed(str(error), misconfigured=False)]
            for message in messages:
                if isinstance(message, Failed):
                    kind = ConfigurationError if message.misconfigured else EngineError
                    raise kind(f"Replica {rank} can't start. {message.message}")
                assert isinstance(message, Ready)
                ready[rank] = message
    # Each measures its own free memory, and a request must fit wherever it goes.
    smallest = min(ready.values(), key=lambda one: one.limits.pool_tokens)
    rows = min(one.resolved["max_running_requests"] for one in ready.values())
    return replace(smallest, resolved=smallest.resolved | {"max_running_requests": rows})
