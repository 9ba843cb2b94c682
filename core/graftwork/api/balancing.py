"""The contract for choosing the replica that serves a request."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from graftwork.api.providers import Context


@dataclass(frozen=True, kw_only=True)
class BalancerContext(Context):
    num_replicas: int
    page_size: int
    pool_tokens: int
    """The tokens of KV that each replica has room for."""


@dataclass(frozen=True, kw_only=True)
class Arrival:
    """One prompt. All its samples go where it does."""

    token_ids: Sequence[int]
    namespace: Hashable = ()
    """Prompts share KV only if this is equal. It covers the salt, the adapter and any images."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    bootstrap_room: int | None = None
    """Callers may give one only to a provider with `Capability.BOOTSTRAP_ROOMS`."""


@dataclass(frozen=True, kw_only=True)
class ReplicaLoad:
    """Counts every request from the moment that it is placed until it ends."""

    dp_rank: int
    num_requests: int = 0
    num_tokens: int = 0
    """Their prompts, and as much of their output as has been sent on."""


class Balancer(ABC):
    """An engine has one, on one thread, however many processes submit requests."""

    def __init__(self, context: BalancerContext) -> None:
        self.context = context

    @abstractmethod
    def choose(self, request: Arrival, replicas: Sequence[ReplicaLoad]) -> int:
        """The `dp_rank` of one of `replicas`, where the request then goes. All output waits.

        They are those that still serve, by rank, or just the one that the caller named. If this
        raises or gives another rank, the request goes to the one with the fewest requests.
        """
