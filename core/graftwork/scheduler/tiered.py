"""The page pool when a tier lies below it. An engine without one runs none of this."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from weakref import WeakKeyDictionary

from graftwork.api import PrefixCache, TierIndex
from graftwork.scheduler.pages import PagePool
from graftwork.scheduler.request import Request
from graftwork.scheduler.sliding import SlidingPool
from graftwork.transport.messages import Ending, RequestSpec


@dataclass
class _Chain:
    names: list[bytes] = field(default_factory=list)
    num_told: int = 0


class TieredPool(PagePool):
    """Tells the tier of committed and evicted pages, and lets it lengthen each hit."""

    def __init__(
        self,
        tier: TierIndex,
        num_pages: int,
        page_size: int,
        build_cache: Callable[[Callable[[int], bool]], PrefixCache],
        sliding: SlidingPool | None = None,
    ) -> None:
        super().__init__(num_pages, page_size, build_cache, sliding)
        self.tier = tier
        self.on_load: Callable[[list[int]], None] = lambda _: None
        """Is told of the pages that the tier fills."""
        self._chains: WeakKeyDictionary[Request, _Chain] = WeakKeyDictionary()

    def state(self) -> Mapping[str, int]:
        return self.tier.state()

    def wanted(self, request: Request, prefix: Sequence[int]) -> list[bytes]:
        """The names of the pages after `prefix` that the request could use."""
        return self._names(request, request.max_reusable)[len(prefix) :]

    def attach(self, request: Request, prefix: Sequence[int]) -> None:
        super().attach(request, prefix)
        found = self.tier.extend(self.wanted(request, prefix), request.pages[len(prefix) :])
        self.on_load(request.pages[len(prefix) :][: sum(found.values())])
        request.num_computed += sum(found.values()) * self.page_size
        if not request.num_retractions:
            counts = {"device": len(prefix), **found}
            request.cached_details = {name: n * self.page_size for name, n in counts.items()}

    def tell_committed(self, request: Request) -> None:
        """Only when the steps that compute its known tokens have run."""
        if request.stale:
            return
        names = self._names(request, min(request.num_computed, len(request.token_ids)))
        chain = self._chains[request]
        new = zip(names[chain.num_told :], request.pages[chain.num_told :], strict=False)
        # Any other page could be freed without an eviction.
        if pages := {name: page for name, page in new if self._indexed[page]}:
            self.tier.committed(names, pages)
            chain.num_told = len(names)

    def release(self, request: Request) -> None:
        if not request.stale:
            self._insert(self._key(request, request.num_computed), request.pages)
        self.tell_committed(request)
        self._chains.pop(request, None)
        super().release(request)

    def clear_cache(self) -> None:
        super().clear_cache()
        self.tier.clear()

    def _unindex(self, pages: Sequence[int]) -> None:
        super()._unindex(pages)
        self.tier.evicted(pages)

    def _names(self, request: Request, num_tokens: int) -> list[bytes]:
        names, size = self._chains.setdefault(request, _Chain()).names, self.page_size
        name = names[-1] if names else sha256(b"namespace " + request.namespace.encode()).digest()
        for start in range(len(names) * size, num_tokens - size + 1, size):
            digest = sha256(name + request.token_ids[start : start + size].tobytes())
            for image in request.spec.images:
                if start <= image.start < start + size:
                    digest.update(image.start.to_bytes(4, "little") + image.digest)
            names.append(name := digest.digest())
        return names[: num_tokens // size]


class Prefetch:
    """A `Prerequisite`: the tier may hold a new request while it fetches the request's pages."""

    def __init__(self, pool: TieredPool, adapter_digests: Mapping[str, str]) -> None:
        self._pool = pool
        self._adapter_digests = adapter_digests
        self._held: set[str] = set()

    @property
    def busy(self) -> bool:
        return bool(self._held)

    def prepare(self, spec: RequestSpec) -> bool:
        request = Request(spec, arrival=0, priority_sign=0)
        request.namespace = self._adapter_digests.get(spec.id, "") + spec.cache_namespace
        names = self._pool.wanted(request, self._pool.cached_prefix(request))
        if not self._pool.tier.prepare(spec.id, names):
            self._held.add(spec.id)
        return spec.id not in self._held

    def take_prepared(self) -> list[tuple[str, Ending | None]]:
        prepared = self._pool.tier.take_prepared()
        self._held.difference_update(prepared)
        return [(request_id, None) for request_id in prepared]

    def forget(self, spec: RequestSpec) -> None:
        self._held.discard(spec.id)
        self._pool.tier.forget(spec.id)
