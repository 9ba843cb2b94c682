"""Keeps a record of each live request, and tells the observers what happens to it."""

import logging
import threading
import time
from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from msgspec.structs import asdict

from graftwork.api.middleware import Caller
from graftwork.api.observers import LoopFigures, Observer, RequestRecord
from graftwork.frontend.decoding import Piece
from graftwork.frontend.intake.sampling import SamplingParams
from graftwork.frontend.jobs import Job, Sample
from graftwork.registry import Entry
from graftwork.transport.messages import Timing

logger = logging.getLogger("graftwork")

_DEFAULTS = asdict(SamplingParams())


@dataclass
class _Watched:
    record: RequestRecord
    num_told: int = 0
    """The tokens that the observers have heard of, and when they last did."""
    told_at: float = 0.0


class Observers:
    """Safe from any thread. It ignores requests that it has not seen start, or has seen end."""

    def __init__(self, observers: Mapping[Entry, Observer]) -> None:
        self._observers = observers
        self._lock = threading.RLock()
        self._live: dict[str, _Watched] = {}
        self._failed: set[tuple[Entry, str]] = set()

    def start(self, job: Job, samples: Iterable[Sample]) -> None:
        caller, now = Caller.current(), time.monotonic()
        if caller.is_probe:
            return
        packed, prompt_ids = b"", array("i")
        with self._lock:
            for sample in samples:
                if sample.spec.token_ids is not packed:  # The samples of a prompt share one copy.
                    packed = sample.spec.token_ids
                    prompt_ids = array("i", packed)
                record = RequestRecord(
                    rid=sample.rid,
                    prompt_ids=prompt_ids,
                    received_at=job.started,
                    submitted_at=now,
                    sampling_params=_notable_params(sample),
                    metadata=sample.spec.metadata,
                    headers=caller.headers,
                    is_streamed=job.is_streamed,
                )
                self._live[sample.spec.id] = _Watched(record)
                self._tell("request_started", record)

    def place(self, sample: Sample) -> None:
        with self._lock:
            if watched := self._live.get(sample.spec.id):
                watched.record.dp_rank = sample.dp_rank

    def note(self, timings: Iterable[Timing]) -> None:
        with self._lock:
            for timing in timings:
                if not (watched := self._live.get(timing.id)):
                    continue
                record = watched.record
                if timing.stage == "enqueue":
                    record.enqueued = timing.start, timing.end
                else:
                    record.prefills.append((timing.start, timing.end))
                if timing.stage == "first_token":
                    watched.num_told = 1
                    record.first_token_at = watched.told_at = time.monotonic()
                    self._tell("first_token", record)

    def advance(self, sample: Sample, piece: Piece) -> None:
        with self._lock:
            if not (watched := self._live.get(sample.spec.id)):
                return
            record = watched.record
            record.output_ids += piece.token_ids
            record.cached_tokens = piece.cached_tokens
            record.cached_details = piece.cached_details
            record.num_retractions = piece.num_retractions
            if (count := len(record.output_ids) - watched.num_told) > 0:
                now = time.monotonic()
                self._tell("later_tokens", record, count, now - watched.told_at)
                watched.num_told, watched.told_at = watched.num_told + count, now
            if piece.finish_reason:
                self.end([sample], piece.finish_reason)

    def end(self, samples: Iterable[Sample], finish_reason: Mapping[str, Any]) -> None:
        with self._lock:
            for sample in samples:
                if watched := self._live.pop(sample.spec.id, None):
                    watched.record.finish_reason = dict(finish_reason)
                    watched.record.ended_at = time.monotonic()
                    self._tell("request_ended", watched.record)

    def report(self, figures: LoopFigures) -> None:
        with self._lock:
            self._tell("loop_reported", figures)

    def close(self) -> None:
        with self._lock:
            self._tell("close")
            self._observers = {}

    def _tell(self, event: str, *arguments: object) -> None:
        for entry, observer in self._observers.items():
            try:
                getattr(observer, event)(*arguments)
            except Exception:
                if (entry, event) not in self._failed:
                    self._failed.add((entry, event))
                    logger.exception("The %s failed in %s. Repeats are not logged.", entry, event)


def _notable_params(sample: Sample) -> dict[str, Any]:
    changed = {name: v for name, v in asdict(sample.params).items() if v != _DEFAULTS[name]}
    resolved = {"max_new_tokens": sample.spec.max_new_tokens}
    return changed | resolved | {"sampling_seed": sample.spec.sampling.seed}
