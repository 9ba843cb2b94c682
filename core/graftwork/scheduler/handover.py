"""The scheduler's half of disaggregation. An engine that does whole requests runs none of this.

A prefill server computes a prompt and gives up its pages. A decode server takes them for a prefix
hit on all but the last token. It computes that one itself, and so draws every token of the output.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Protocol

import msgspec

from graftwork.api import Grant, Half, KVTransfer, Meeting, Outcome, Setback, SideWork
from graftwork.scheduler.request import Request
from graftwork.scheduler.scheduler import Scheduler
from graftwork.transport.messages import Ending, RequestSpec, TokenLogprobs


class Copier(Protocol):
    @property
    def page_bytes(self) -> int: ...

    def save(self, pages: Sequence[int], offset: int) -> SideWork:
        """Copy committed pages to the buffer."""

    def load(self, pages: Sequence[int], offset: int, skipped: int) -> SideWork:
        """Fill all but the first `skipped` of them from the buffer, before the next step."""


class _Note(msgspec.Struct):
    """What comes with the pages."""

    weight_version: str | None = None
    cached_tokens: int = 0
    prompt_logprobs: list[TokenLogprobs] = []


@dataclass
class _Half:
    spec: RequestSpec
    num_pages: int
    num_updates: int
    offset: int | None = None
    note: _Note | None = None
    num_skipped: int = 0
    """Leading pages that the decode server turned out to have."""
    is_copying: bool = False
    """Meanwhile its bytes stay its own, even if it ends."""


class Handover(ABC):
    """A `Prerequisite`, which holds a request until the transfer grants it bytes."""

    def __init__(
        self,
        scheduler: Scheduler,
        transfer: KVTransfer,
        copier: Copier,
        terms: Mapping[str, str],
        weight_version: str,
    ) -> None:
        self._scheduler = scheduler
        self._transfer = transfer
        self._copier = copier
        self._terms = terms
        self._weight_version = weight_version
        self._num_updates = 0
        self._ended_here = Setback(
            "abort", f"The request was aborted or has failed on the {transfer.context.role} server."
        )
        self._halves: dict[str, _Half] = {}
        self._prepared: dict[str, Ending | None] = {}
        self._unlaunched: list[tuple[_Half, Request]] = []
        self._copies: deque[tuple[_Half, Request, SideWork]] = deque()
        self._opened: set[str] = set()
        """Live requests that the transfer has been told of, even if it is done with them."""
        self._num_pages_moved = 0

    @property
    def needs_polling(self) -> bool:
        return bool(self._halves or self._copies or self._unlaunched)

    @property
    def busy(self) -> bool:
        return self.needs_polling or bool(self._prepared)

    def state(self) -> dict[str, int]:
        return {
            "num_open_transfers": len(self._halves),
            "num_transferred_pages": self._num_pages_moved,
        }

    def weights_changed(self, version: str | None) -> None:
        self._weight_version = version or self._weight_version
        self._num_updates += 1

    def prepare(self, spec: RequestSpec) -> bool:
        if not spec.bootstrap:
            return True  # A probe, which runs here from start to end.
        num_pages = self._scheduler.pool.pages_for(len(spec.token_ids) // 4 - 1)
        size = num_pages * self._copier.page_bytes
        if refusal := spec.bootstrap.refusal or self._refusal(size):
            self._prepared[spec.id] = refusal
        else:
            self._opened.add(spec.id)
            self._halves[spec.id] = _Half(spec, num_pages, self._num_updates)
            meeting, terms = _meeting(spec), self._terms_of(spec)
            self._transfer.open(Half(request_id=spec.id, meeting=meeting, size=size, terms=terms))
        return False

    def take_prepared(self) -> list[tuple[str, Ending | None]]:
        prepared, self._prepared = self._prepared, {}
        return list(prepared.items())

    def forget(self, spec: RequestSpec) -> None:
        self._prepared.pop(spec.id, None)
        if (half := self._halves.pop(spec.id, None)) and not half.is_copying:
            self._transfer.release(spec.id, self._ended_here)

    def ended(self, spec: RequestSpec, ending: Ending) -> None:
        """Tell the other half why, if the transfer has never heard of this one."""
        if spec.id in self._opened:
            self._opened.remove(spec.id)
        elif spec.bootstrap:
            ending = spec.bootstrap.refusal or ending
            reason = "abort" if ending.reason in ("stop", "length") else ending.reason
            message = f"On the {self._transfer.context.role} server: {ending.message}"
            self._transfer.decline(_meeting(spec), Setback(reason, message))

    def admitted(self, request: Request) -> None:  # noqa: B027
        """It has its pages, and no chunk yet."""

    def takes(self, request: Request) -> bool:
        """Its prompt is committed. If true, it is held again, and keeps its pages for now."""
        return False

    def poll(self) -> None:
        """Before each plan."""
        while self._copies and self._copies[0][2].is_done():
            half, request, _ = self._copies.popleft()
            half.is_copying = False
            self._copied(half, request)
            if request.id not in self._halves:
                self._transfer.release(request.id, self._ended_here)
        for event in self._transfer.poll():
            if not (live := self._halves.get(event.request_id)):
                continue
            if isinstance(event, Outcome):
                self._conclude(event)
            else:
                live.offset = event.offset
                self._prepared[event.request_id] = self._granted(live, event)

    def launch_copies(self) -> None:
        """After each plan, and before its launch."""
        unlaunched, self._unlaunched = self._unlaunched, []
        self._copies += [(half, request, self._copy(half, request)) for half, request in unlaunched]

    def _conclude(self, outcome: Outcome) -> None:
        setback = outcome.setback
        ending = Ending(setback.reason, setback.message) if setback else Ending("length")
        self._scheduler.abort(outcome.request_id, ending)

    def _order_copy(self, half: _Half, request: Request) -> None:
        half.is_copying = True
        self._unlaunched.append((half, request))

    def _refusal(self, size: int) -> Ending | None:
        if size <= (room := len(self._transfer.context.buffer)):
            return None
        return Ending(
            "invalid",
            f"The prompt's KV takes {size / 2**20:.1f} MiB, and the transfer buffer has "
            f"{room / 2**20:.1f}. Shorten the prompt, or raise disaggregation_buffer_mb.",
        )

    def _terms_of(self, spec: RequestSpec) -> dict[str, str]:
        prompt = sha256(spec.token_ids + b"".join(image.digest for image in spec.images))
        scored = spec.logprobs if spec.logprobs and spec.logprobs.prompt_start is not None else None
        return {
            **self._terms,
            "the prompt": f"{len(spec.token_ids) // 4} tokens, hash {prompt.hexdigest()[:32]}",
            "the adapter": self._scheduler.adapter_digests.get(spec.id, "none"),
            "the input logprobs": repr(scored),
        }

    def _granted(self, half: _Half, grant: Grant) -> Ending | None:
        return None

    @abstractmethod
    def _copy(self, half: _Half, request: Request) -> SideWork: ...

    @abstractmethod
    def _copied(self, half: _Half, request: Request) -> None: ...


class Sending(Handover):
    """No prompt is read before its decode half waits and its KV has a place to go."""

    @property
    def busy(self) -> bool:
        """An update can't wait for a decode half, as an update may be holding that back."""
        granted = any(half.offset is not None for half in self._halves.values())
        return granted or bool(self._prepared or self._copies or self._unlaunched)

    def takes(self, request: Request) -> bool:
        if not (half := self._halves.get(request.id)):
            return False
        half.note = _Note(self._weight_version, request.cached_tokens, request.prompt_logprobs)
        request.prompt_logprobs = []
        self._order_copy(half, request)
        return True

    def _copy(self, half: _Half, request: Request) -> SideWork:
        assert half.offset is not None
        return self._copier.save(request.pages[: half.num_pages], half.offset)

    def _copied(self, half: _Half, request: Request) -> None:
        self._scheduler.take_back(request)
        if request.id in self._halves:
            self._num_pages_moved += half.num_pages
            self._transfer.send(request.id, msgspec.msgpack.encode(half.note))


class Receiving(Handover):
    """KV waits in the buffer, so a request takes no page and no row until it can run."""

    def admitted(self, request: Request) -> None:
        half = self._halves.get(request.id)
        if not (half and half.note) or half.is_copying:
            return  # After a retraction it computes what the cache has lost.
        if half.num_updates == self._num_updates:
            request.prompt_logprobs = half.note.prompt_logprobs
            request.cached_tokens, request.cached_details = half.note.cached_tokens, None
            if request.num_computed < request.max_reusable:
                half.num_skipped = request.num_computed // self._scheduler.pool.page_size
                request.num_computed = request.max_reusable
                self._order_copy(half, request)
                return
        self.forget(request.spec)

    def _granted(self, half: _Half, grant: Grant) -> Ending | None:
        try:
            half.note = msgspec.msgpack.decode(grant.note, type=_Note) if grant.note else _Note()
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            return Ending("error", f"What came with the prompt's KV can't be read: {error}")
        if half.note.weight_version in (None, self._weight_version):
            return None
        return Ending(
            "error",
            f"The servers disagree on weight_version: {half.note.weight_version!r} for prefill, "
            f"{self._weight_version!r} for decode. Give both the same weights.",
        )

    def _copy(self, half: _Half, request: Request) -> SideWork:
        assert half.offset is not None
        self._num_pages_moved += half.num_pages - half.num_skipped
        return self._copier.load(request.pages[: half.num_pages], half.offset, half.num_skipped)

    def _copied(self, half: _Half, request: Request) -> None:
        self._halves.pop(request.id, None)


def _meeting(spec: RequestSpec) -> Meeting:
    assert spec.bootstrap
    where, room = spec.bootstrap, spec.bootstrap_room or 0
    return Meeting(host=where.host, port=where.port, room=room, sample=where.sample)
