"""The suite for an `Observer`."""

import time
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from typing import Any

import pytest

from graftwork.api.observers import LoopFigures, Observer, ObserverContext, RequestRecord
from graftwork.testing.base import Contract

_AWKWARD = 'a "b"\\\n\u2028%s{0}\x1b[2J한'


class ObserverContract(Contract):
    """An observer must take every course of a request without raising, and change nothing."""

    kind = "observer"

    @pytest.fixture
    def observer(self) -> Iterator[Observer]:
        """A new one, which is closed after the test."""
        observer: Observer = self.build(ObserverContext(served_model_name=_AWKWARD))
        yield observer
        observer.close()

    def request(self, **fields: Any) -> RequestRecord:
        """A record that has just started, with these fields changed."""
        now = time.monotonic()
        usual = RequestRecord(rid="a", prompt_ids=[5, 6, 7], received_at=now, submitted_at=now)
        return replace(usual, **fields)

    def tell(self, observer: Observer, event: str, request: RequestRecord, *more: Any) -> None:
        before = deepcopy(vars(request))
        getattr(observer, event)(request, *more)
        assert vars(request) == before, f"{event} changed the record."

    def _run(self, observer: Observer, request: RequestRecord, reach: int, ending: str) -> None:
        """Take a started request through the first `reach` of its four stages, and end it."""
        now = time.monotonic()
        if reach > 0:
            request.enqueued = now, now
        if reach > 1:
            request.prefills += [(now, now), (now, now)]
        if reach > 2:
            request.first_token_at = now
            self.tell(observer, "first_token", request)
        if reach > 3:
            request.output_ids += [8, 9, 10]
            self.tell(observer, "later_tokens", request, 2, 0.0)
        request.ended_at = time.monotonic()
        request.finish_reason = {"type": ending, "message": _AWKWARD}
        self.tell(observer, "request_ended", request)

    def test_a_request_may_end_at_any_stage(self, observer: Observer) -> None:
        for reach in range(5):
            for ending in ("stop", "length", "abort", "error"):
                request = self.request()
                self.tell(observer, "request_started", request)
                self._run(observer, request, reach, ending)

    def test_requests_overlap(self, observer: Observer) -> None:
        requests = [self.request(rid="a", is_streamed=True), self.request(rid="b")]
        for request in requests:
            self.tell(observer, "request_started", request)
        for request in requests:
            self._run(observer, request, 4, "stop")

    def test_what_a_client_sends_may_be_anything(self, observer: Observer) -> None:
        request = self.request(
            rid='"%s{0}\\한',
            sampling_params={"stop": (_AWKWARD,), "logit_bias": {5: -1.0}},
            metadata={_AWKWARD: [None, {"a": 1.5}]},
            headers={"traceparent": _AWKWARD, "x-other": ""},
        )
        self.tell(observer, "request_started", request)
        self._run(observer, request, 4, "stop")

    def test_figures_may_come_without_requests(self, observer: Observer) -> None:
        busy = LoopFigures(num_running_reqs=2, token_usage=1.0, num_steps=9, num_retractions=1)
        for figures in (LoopFigures(), busy, busy):
            observer.loop_reported(figures)
