"""Who holds which KV page."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from graftwork.api import CacheKey, PrefixCache
from graftwork.scheduler.guards import GuardedCache
from graftwork.scheduler.images import ImageIds
from graftwork.scheduler.request import Request
from graftwork.scheduler.sliding import SlidingPool


class PagePool:
    """Pages 1 to `num_pages`. Each is free, or held by requests, by the prefix cache or by both.

    `build_cache` is given the function that tells whether requests hold a page. What is
    attached, indexed, released or evicted here is so in the `sliding` pool too.
    """

    def __init__(
        self,
        num_pages: int,
        page_size: int,
        build_cache: Callable[[Callable[[int], bool]], PrefixCache],
        sliding: SlidingPool | None = None,
    ) -> None:
        self.sliding = sliding
        self.num_pages = num_pages
        self.page_size = page_size
        self.lookahead = 0
        """1 if a page's contents depend on the token after it, which its key then covers."""
        self.num_idle = 0
        """Pages that only the cache holds."""
        # A stack, so that memory which the system maps on first use is used again first.
        self._free = list(range(num_pages, 0, -1))
        self._users = [0] * (num_pages + 1)
        self._indexed = bytearray(num_pages + 1)
        self._cache = GuardedCache(build_cache, self._users, self._indexed, self.clear_cache)
        self._image_ids = ImageIds(self.clear_cache)

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def num_available(self) -> int:
        return len(self._free) + self.num_idle

    def state(self) -> Mapping[str, int]:
        """Figures of what lies below the pool."""
        return {}

    def count_used(self) -> int:
        """Counted afresh, so that free, idle and used pages add up only if none was lost."""
        return len(self._users) - self._users.count(0)

    def pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)

    def cached_prefix(self, request: Request) -> Sequence[int]:
        """The longest that every pool can serve."""
        prefix = self._cache.match(self._key(request, request.max_reusable))
        return self.sliding.servable(prefix) if self.sliding else prefix

    def cost(self, request: Request, prefix: Sequence[int]) -> int:
        """By how much `attach` would lower `num_available`."""
        users = self._users
        return self.pages_for(len(request.token_ids)) - sum(1 for page in prefix if users[page])

    def gains(self, requests: Iterable[Request], prefix: Sequence[int]) -> Iterator[int]:
        """The pages that releasing each request in turn would free, apart from `prefix`."""
        users, kept, released = self._users, set(prefix), Counter[int]()
        for request in requests:
            released.update(request.pages)
            yield sum(released[page] == users[page] for page in request.pages if page not in kept)

    def attach(self, request: Request, prefix: Sequence[int]) -> None:
        """Give a request its cached `prefix`, and new pages for all its other known tokens."""
        users = self._users
        for page in prefix:
            if not users[page]:
                self.num_idle -= 1
            users[page] += 1
        request.pages = list(prefix)
        request.num_computed = len(prefix) * self.page_size
        if self.sliding:
            self.sliding.attach(request, prefix)
        if prefix:
            self._cache.record_hit(self._key(request, request.num_computed))
        request.pages += self.allocate(self.pages_for(len(request.token_ids)) - len(prefix))

    def allocate(self, count: int) -> list[int]:
        """Take `count` pages, at most `num_available`, for one user each."""
        if count > len(self._free):
            self._unindex(self._cache.evict(count - len(self._free)))
        pages = [self._free.pop() for _ in range(count)]
        for page in pages:
            self._users[page] = 1
        return pages

    def trim(self, request: Request) -> None:
        """Take back the pages that a request with no launched step was given for drafts in vain."""
        needed = self.pages_for(request.num_computed)
        while len(request.pages) > needed:
            self._users[page := request.pages.pop()] = 0
            self._free.append(page)
        if self.sliding:
            self.sliding.trim(request, needed)

    def index(self, request: Request) -> None:
        """Offer the cache the pages of a running request that are computed or planned."""
        key = self._key(request, request.num_computed)
        known = self._cache.match(key)
        # Pages in use beneath an unused twin would keep the twin from eviction.
        if list(known) == request.pages[: len(known)] and not request.stale:
            self._insert(key, request.pages)
        self._tie(request)

    def release(self, request: Request) -> None:
        """Take back a request's pages, once no launched step uses them. The cache may keep them."""
        if not request.stale:
            self._insert(self._key(request, request.num_computed), request.pages)
        if self.sliding:
            self._tie(request)
            self.sliding.release(request)
        users, indexed, num_free = self._users, self._indexed, len(self._free)
        for page in reversed(request.pages):
            users[page] -= 1
            if users[page]:
                continue
            if indexed[page]:
                self.num_idle += 1
            else:
                self._free.append(page)
        if self.sliding:
            self.sliding.untie(self._free[num_free:])
        request.pages = []
        request.num_computed = 0
        request.stale = False

    def clear_cache(self) -> None:
        self._cache.clear()
        self._unindex([page for page, indexed in enumerate(self._indexed) if indexed])

    def _key(self, request: Request, num_tokens: int) -> CacheKey:
        num_tokens = min(num_tokens, len(request.token_ids) - self.lookahead)
        whole_pages = request.token_ids[: num_tokens - num_tokens % self.page_size + self.lookahead]
        if request.spec.images and not request.image_ids:
            request.image_ids = {i.start: self._image_ids.of(i.digest) for i in request.spec.images}
        for position, image_id in request.image_ids.items():
            if position < len(whole_pages):
                whole_pages[position] = image_id
        if self.lookahead:
            return CacheKey(whole_pages[1:], f"{whole_pages[0]} {request.namespace}")
        return CacheKey(whole_pages, request.namespace)

    def _insert(self, key: CacheKey, pages: list[int]) -> None:
        if key.token_ids:
            for page in self._cache.insert(key, pages[: len(key.token_ids) // self.page_size]):
                self._indexed[page] = True

    def _tie(self, request: Request) -> None:
        if self.sliding and not request.stale:
            key = self._key(request, request.num_computed)
            known = self._cache.match(key)
            # Its own pages beneath a twin are indexed only at its release, after its window moved.
            own = request.pages[len(known) : len(key.token_ids) // self.page_size]
            self.sliding.tie(request, [*known, *own])

    def _unindex(self, pages: Sequence[int]) -> None:
        if self.sliding:
            self.sliding.untie(pages)
        for page in pages:
            self._indexed[page] = False
            if not self._users[page]:
                self.num_idle -= 1
                self._free.append(page)
