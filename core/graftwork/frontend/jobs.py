"""Holds the results of one `generate` call between the thread that reads the link and the caller.

Pieces that the caller hasn't yet taken merge, so a slow reader costs no memory beyond its output.
"""

import asyncio
import concurrent.futures
import threading
import time
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from graftwork.frontend.decoding import Decoder, Piece
from graftwork.frontend.intake.sampling import SamplingParams
from graftwork.transport.messages import RequestSpec

Result = dict[str, Any]
Waiter = asyncio.Future[None] | concurrent.futures.Future[None]


class Sample:
    """One request, and its output so far. `group` is the `rid` that the caller gave."""

    def __init__(
        self,
        index: int,
        rid: str,
        group: str,
        spec: RequestSpec,
        params: SamplingParams,
        decoder: Decoder,
    ) -> None:
        self.index = index
        self.rid = rid or spec.id
        self.group = group
        self.spec = spec
        self.params = params
        self.decoder = decoder
        self.prompt_tokens = len(spec.token_ids) // 4
        self.dp_rank: int | None = None
        self._text: list[str] = []
        self._token_ids: list[int] = []
        self._lists: dict[str, list[Any]] = defaultdict(list)
        self._meta: dict[str, Any] = {
            "id": self.rid,
            "finish_reason": None,
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": 0,
            "reasoning_tokens": 0,
            "dp_rank": None,
        }

    def report_replica(self, dp_rank: int) -> None:
        self.dp_rank = self._meta["dp_rank"] = dp_rank

    def report_prompt(self, token_ids: list[int]) -> None:
        self._lists["prompt_token_ids"] = token_ids

    def add(self, piece: Piece, weight_version: str, started: float) -> None:
        if piece.text is not None:
            self._text.append(piece.text)
        self._token_ids += piece.token_ids
        for key, rows in piece.lists.items():
            self._lists[key] += rows
        meta = self._meta
        meta["completion_tokens"] += len(piece.token_ids)
        meta["reasoning_tokens"] = piece.reasoning_tokens
        meta["weight_version"] = weight_version
        meta["cached_tokens"] = piece.cached_tokens
        meta["num_retractions"] = meta["total_retractions"] = piece.num_retractions
        if piece.finish_reason:
            meta["finish_reason"] = piece.finish_reason
            meta["e2e_latency"] = time.monotonic() - started
            if piece.cached_details:
                meta["cached_tokens_details"] = piece.cached_details
            if tally := piece.draft_tally:
                meta["spec_verify_ct"] = tally.num_steps
                meta["spec_accept_rate"] = tally.num_accepted / tally.num_drafted
                meta["spec_accept_length"] = tally.accept_length

    def render(self, *, forget: bool) -> Result:
        """A result that shares no list with a later one. After `forget`, that starts afresh."""
        result: Result = {}
        if self._text:
            result["text"] = text = "".join(self._text)
            self._text = [] if forget else [text]
        result["output_ids"] = self._token_ids.copy()
        result["meta_info"] = self._meta | {key: v.copy() for key, v in self._lists.items()}
        if forget:
            self._token_ids.clear()
            self._lists.clear()
        return result


class Job:
    """Methods that change it return the waiter to `wake`, so that many can be woken at once."""

    def __init__(self, *, is_batch: bool, streamed: bool, incremental: bool) -> None:
        self.samples: list[Sample] = []
        self._is_batch = is_batch
        self.is_streamed = streamed
        self._incremental = incremental
        self.started = time.monotonic()
        self._lock = threading.Lock()
        self._unread: OrderedDict[int, Sample] = OrderedDict()
        self._num_unfinished = 0
        self._is_over = False
        self._error: Exception | None = None
        self._waiter: Waiter | None = None

    @property
    def is_list(self) -> bool:
        return self._is_batch or len(self.samples) > 1

    @property
    def is_exhausted(self) -> bool:
        with self._lock:
            return not (self._num_unfinished or self._unread or self._error)

    def extend(self, samples: list[Sample]) -> bool:
        """Add samples, all before the first read. False if it has failed or been discarded."""
        with self._lock:
            if not self._is_over:
                self.samples += samples
                self._num_unfinished += len(samples)
            return not self._is_over

    def publish(self, sample: Sample, piece: Piece, weight_version: str) -> Waiter | None:
        with self._lock:
            if self._is_over:
                return None
            sample.add(piece, weight_version, self.started)
            if piece.finish_reason:
                self._num_unfinished -= 1
            elif not self.is_streamed:
                return None
            self._unread[sample.index] = sample
            return self._take_waiter()

    def fail(self, error: Exception) -> Waiter | None:
        with self._lock:
            self._is_over, self._num_unfinished, self._error = True, 0, error
            return self._take_waiter()

    def discard(self) -> Waiter | None:
        with self._lock:
            self._is_over, self._num_unfinished, self._error = True, 0, None
            self._unread.clear()
            return self._take_waiter()

    def take(self) -> tuple[int, Result] | None:
        """The index and result of the sample that has waited longest to be read, if any has."""
        with self._lock:
            if self._unread:
                index, sample = self._unread.popitem(last=False)
                return index, sample.render(forget=self._incremental)
            if self._error:
                raise self._error
            return None

    def raise_if_refused(self) -> None:
        with self._lock:
            if self._error and not self._unread:
                raise self._error

    def watch(self, waiter: Waiter) -> bool:
        """Have `waiter` woken by the next change. False if there is no need to wait."""
        with self._lock:
            if self._unread or not self._num_unfinished:
                return False
            if self._waiter:
                raise RuntimeError("A stream can have only one reader at a time.")
            self._waiter = waiter
            return True

    def _take_waiter(self) -> Waiter | None:
        waiter, self._waiter = self._waiter, None
        return waiter


def wake(waiters: Iterable[Waiter | None]) -> None:
    """Wake from any thread, with one system call for each event loop however many wait on it."""
    by_loop = defaultdict(list)
    for waiter in waiters:
        if isinstance(waiter, asyncio.Future):
            by_loop[waiter.get_loop()].append(waiter)
        elif waiter:
            waiter.set_result(None)
    for loop, futures in by_loop.items():
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(_resolve, futures)


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
