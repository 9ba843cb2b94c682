"""The contract for deciding who runs next, who waits and who is retracted."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from graftwork.api.providers import Context


class RequestView(Protocol):
    """A live, read-only view of a request. It is hashable, and the same object for its life."""

    @property
    def id(self) -> str:
        """The `request_id` of other contracts. It is unique, unlike a caller's `rid`."""

    @property
    def arrival(self) -> int:
        """Counts up in order of submission. A retracted request keeps its number."""

    @property
    def urgency(self) -> float:
        """Larger is more urgent. Zero without priority scheduling; with it, -inf if unset."""

    @property
    def metadata(self) -> Mapping[str, Any]:
        """What the caller passed as `metadata`."""

    @property
    def token_ids(self) -> Sequence[int]:
        """The prompt, then the output so far."""

    @property
    def num_prompt_tokens(self) -> int: ...

    @property
    def max_new_tokens(self) -> int: ...


@dataclass(frozen=True, kw_only=True)
class PolicyContext(Context):
    page_size: int
    seed: int
    cached_pages: Callable[[RequestView], Sequence[int]]
    """The pages that the cache holds now for a waiting request's leading tokens.

    Requests share a cached prefix exactly as far as their pages are equal. Each call searches
    the cache.
    """


class SchedulingPolicy(ABC):
    """Owns the order of the waiting requests. Core decides whether the next one fits."""

    def __init__(self, context: PolicyContext) -> None:
        self.context = context

    @abstractmethod
    def add(self, request: RequestView) -> None:
        """A request has arrived or been retracted, and now waits."""

    @abstractmethod
    def remove(self, request: RequestView) -> None:
        """A waiting request has been admitted or aborted."""

    @abstractmethod
    def candidates(self) -> Iterable[RequestView]:
        """The waiting requests, best first. Leave one out to hold it back.

        Called at most once a step. Core reads only as far as the first that doesn't fit, so be
        lazy if the queue can be long. It calls `remove` after it has stopped reading.
        """

    def victims(self, running: Sequence[RequestView]) -> Iterable[RequestView]:
        """All of `running`, in the order in which to retract them when KV runs out."""
        return sorted(running, key=lambda request: (request.urgency, -request.arrival))

    def limit_grant(self, request: RequestView, num_tokens: int) -> int:
        """How many of the `num_tokens` prompt tokens on offer the request gets: at least one."""
        return num_tokens

    def served(self, requests: Sequence[RequestView], num_tokens: Sequence[int]) -> None:  # noqa: B027
        """A step has been planned that computes `num_tokens[i]` tokens for `requests[i]`.

        Accepted drafts come in a call of their own, when their step is committed.
        """
