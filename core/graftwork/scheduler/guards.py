"""Keep a failure of a policy or the cache from leaving a plan half made.

The call gets a harmless answer. A scheduling policy and a cache hold only what can be made again,
so one that fails is replaced. If the replacement can't be built, the engine stops.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, wraps
from operator import index
from typing import Any, TypeVar, cast

from graftwork.api import (
    CacheKey,
    CommittedStep,
    DraftOffer,
    DraftPolicy,
    DraftQuota,
    PrefixCache,
    RequestView,
    SchedulingPolicy,
    name_failure,
)
from graftwork.transport.messages import Ending, sendable

logger = logging.getLogger("graftwork")

F = TypeVar("F", bound=Callable[..., Any])
_NO_DRAFTS = DraftQuota(length=0, num_requests=0)


def _or_else(answer: Callable[..., Any]) -> Callable[[F], F]:
    """If the method raises, its guard recovers, and `answer` is given the same arguments."""

    def decorate(method: F) -> F:
        @wraps(method)
        def guarded(guard: Any, *arguments: Any) -> Any:
            try:
                return method(guard, *arguments)
            except Exception as error:
                guard.recover(error, *arguments[:1])
                return answer(*arguments)

        return cast(F, guarded)

    return decorate


def _nothing(*_: object) -> tuple[()]:
    return ()


class GuardedPolicy:
    """The requests of a call that fails are left in `failed`, for the scheduler to end."""

    def __init__(self, build: Callable[[], SchedulingPolicy]) -> None:
        self._build = build
        self._policy = build()
        self._waiting: dict[RequestView, None] = {}
        self.failed: dict[str, Ending] = {}

    @_or_else(_nothing)
    def add(self, request: RequestView) -> None:
        if request.id not in self.failed:
            self._waiting[request] = None
            self._policy.add(request)

    @_or_else(_nothing)
    def remove(self, request: RequestView) -> None:
        if request in self._waiting:
            del self._waiting[request]
            self._policy.remove(request)

    def candidates(self) -> Iterator[RequestView]:
        offered: set[RequestView] = set()
        try:
            for request in self._policy.candidates():
                if request not in self._waiting or request in offered:
                    raise ValueError("candidates() must give only waiting requests, each once.")
                offered.add(request)
                yield request
        except Exception as error:
            self.recover(error, [request for request in self._waiting if request not in offered])

    @_or_else(reversed)
    def victims(self, running: Sequence[RequestView]) -> Iterable[RequestView]:
        victims = list(self._policy.victims(list(running)))
        if len(victims) != len(running) or set(victims) != set(running):
            raise ValueError("victims() must give each running request once.")
        return victims

    @_or_else(lambda _, num_tokens: num_tokens)
    def limit_grant(self, request: RequestView, num_tokens: int) -> int:
        return max(1, min(num_tokens, int(self._policy.limit_grant(request, num_tokens))))

    @_or_else(_nothing)
    def served(self, requests: Sequence[RequestView], num_tokens: Sequence[int]) -> None:
        self._policy.served(requests, num_tokens)

    def recover(self, error: Exception, touched: RequestView | Sequence[RequestView]) -> None:
        message = f"Scheduling failed with {name_failure(error)}: {error}"
        logger.error("%s The policy is built anew.", message, exc_info=error)
        for request in touched if isinstance(touched, Sequence) else [touched]:
            self.failed[request.id] = Ending("error", sendable(message))
            self._waiting.pop(request, None)
        self._policy = self._build()
        try:
            for request in self._waiting:
                self._policy.add(request)
        except Exception as again:
            self.recover(again, list(self._waiting))


class GuardedCache:
    """A failure costs the cached prefixes, and no request. `users` and `indexed` go by page."""

    def __init__(
        self,
        build: Callable[[Callable[[int], bool]], PrefixCache],
        users: Sequence[int],
        indexed: Sequence[int],
        forget_all: Callable[[], None],
    ) -> None:
        self._build = partial(build, lambda page: users[page] > 0)
        self._cache = self._build()
        self._users = users
        self._indexed = indexed
        self._forget_all = forget_all
        self._has_failed = False

    @_or_else(_nothing)
    def match(self, key: CacheKey) -> Sequence[int]:
        pages = self._cache.match(key).pages
        # Only the last, since a blocked request is looked up in every step.
        if len(pages) and not self._indexed[pages[-1]]:
            raise ValueError("match() gave a page that the cache doesn't hold.")
        return pages

    @_or_else(_nothing)
    def record_hit(self, key: CacheKey) -> None:
        self._cache.record_hit(key)

    @_or_else(_nothing)
    def insert(self, key: CacheKey, pages: Sequence[int]) -> Sequence[int]:
        adopted = list(self._cache.insert(key, pages))
        if adopted and not set(adopted).issubset(pages):
            raise ValueError("insert() adopted a page that wasn't offered.")
        return adopted

    @_or_else(_nothing)
    def evict(self, count: int) -> Sequence[int]:
        pages = list(self._cache.evict(count))
        freed = {page for page in pages if self._indexed[page] and not self._users[page]}
        if len(freed) < max(count, len(pages)):
            raise ValueError("evict() must give enough of its own unused pages, each once.")
        return pages

    def clear(self) -> None:
        try:
            self._cache.clear()
        except Exception as error:
            self._replace(error)

    def recover(self, error: Exception, _: object) -> None:
        self._replace(error)
        self._forget_all()

    def _replace(self, error: Exception) -> None:
        if not self._has_failed:
            message = "Caching failed with %s. The cache is built anew. Repeats are not logged."
            logger.error(message, name_failure(error), exc_info=error)
        self._has_failed = True
        self._cache = self._build()


class GuardedDraftPolicy:
    """Requests need no drafts, so one that fails is just asked no more."""

    def __init__(self, policy: DraftPolicy) -> None:
        self._policy: DraftPolicy | None = policy
        self._most = policy.context.max_drafts

    @_or_else(lambda _: _NO_DRAFTS)
    def choose(self, offer: DraftOffer) -> DraftQuota:
        if self._policy is None or not offer.num_requests:
            return _NO_DRAFTS
        quota = self._policy.choose(offer)
        length, count = index(quota.length), index(quota.num_requests)
        fits = 0 <= length <= self._most and 0 <= count <= offer.num_requests
        if not fits or length * count > offer.room:
            raise ValueError(f"{quota} exceeds {offer}, or {self._most} drafts for a request")
        return DraftQuota(length=length, num_requests=count) if length and count else _NO_DRAFTS

    @_or_else(_nothing)
    def observe(self, step: CommittedStep) -> None:
        if self._policy is not None:
            self._policy.observe(step)

    def recover(self, error: Exception, _: object) -> None:
        logger.error("Drafting has stopped, after %s.", name_failure(error), exc_info=error)
        self._policy = None
