"""The suite for KV transfers. Both servers are played in this process, on loopback."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack

import numpy as np
import pytest

from graftwork.api import (
    Capability,
    Grant,
    Half,
    KVTransfer,
    Meeting,
    Outcome,
    Setback,
    TransferContext,
)
from graftwork.testing.base import Contract

_BUFFER_BYTES = 24 << 20
_TERMS = {"page_size": "16"}
_LEFT = Setback("abort", "The caller has left.")


class _End:
    """One server's transfer, and the events that the test has yet to look at."""

    def __init__(self, transfer: KVTransfer) -> None:
        self.transfer = transfer
        self.buffer = transfer.context.buffer
        self._events: list[Grant | Outcome] = []

    def has_news(self, request_id: str) -> bool:
        self._events += self.transfer.poll()
        return any(event.request_id == request_id for event in self._events)

    def next(self, request_id: str) -> Grant | Outcome:
        deadline = time.monotonic() + 30
        while not self.has_news(request_id):
            assert time.monotonic() < deadline, f"nothing became of {request_id}"
            time.sleep(0.002)
        event = next(event for event in self._events if event.request_id == request_id)
        self._events.remove(event)
        return event

    def grant(self, request_id: str) -> Grant:
        event = self.next(request_id)
        assert isinstance(event, Grant), event
        assert event.offset % 8 == 0
        return event

    def setback(self, request_id: str) -> Setback:
        event = self.next(request_id)
        assert isinstance(event, Outcome), event
        assert event.setback
        self.transfer.release(request_id, _LEFT)
        return event.setback


class _Pair:
    def __init__(self, prefill: _End, decode: _End) -> None:
        self.prefill, self.decode = prefill, decode

    def meeting(self, room: int, sample: int = 0) -> Meeting:
        port = self.prefill.transfer.port or 0
        return Meeting(host="127.0.0.1", port=port, room=room, sample=sample)

    def open(self, end: _End, room: int, size: int, terms: Mapping[str, str] = _TERMS) -> None:
        half = Half(request_id=str(room), meeting=self.meeting(room), size=size, terms=terms)
        end.transfer.open(half)

    def open_both(self, room: int, size: int) -> None:
        self.open(self.prefill, room, size)
        self.open(self.decode, room, size)

    def fill(self, name: str, size: int) -> bytes:
        data = np.random.default_rng(list(name.encode())).bytes(size)
        self.prefill.buffer[self.prefill.grant(name).offset :][:size] = memoryview(data)
        self.prefill.transfer.send(name, name.encode())
        return data

    def take(self, name: str, data: bytes) -> None:
        grant = self.decode.grant(name)
        assert grant.note == name.encode()
        is_equal = self.decode.buffer[grant.offset :][: len(data)].tobytes() == data
        assert is_equal
        assert self.prefill.next(name) == Outcome(name)
        for end in (self.prefill, self.decode):
            end.transfer.release(name, _LEFT)

    def assert_nothing_is_held(self) -> None:
        self.open_both(999, _BUFFER_BYTES)
        self.take("999", self.fill("999", _BUFFER_BYTES))


class TransferContract(Contract):
    """A transfer that is `ALONE` takes only the first test."""

    kind = "transfer"

    @pytest.fixture
    def connect(self) -> Iterator[Callable[[float], _Pair]]:
        def build(role: str, timeout: float) -> _End:
            context = TransferContext(
                role="prefill" if role == "prefill" else "decode",
                buffer=np.full(_BUFFER_BYTES, 255, np.uint8),
                host="127.0.0.1",
                port=0,
                timeout=timeout,
            )
            transfer: KVTransfer = self.build(context)
            cleanup.callback(transfer.close)
            return _End(transfer)

        with ExitStack() as cleanup:
            yield lambda timeout: _Pair(build("prefill", timeout), build("decode", timeout))

    @pytest.fixture
    def pair(self, connect: Callable[[float], _Pair]) -> _Pair:
        self._need_a_peer()
        return connect(60)

    def _need_a_peer(self) -> None:
        if self.declares(Capability.ALONE):
            pytest.skip("It has no other server.")

    def test_both_halves_are_granted_bytes_and_end(self, connect: Callable[[float], _Pair]) -> None:
        pair = connect(60)
        pair.open_both(1, 1000)
        pair.fill("1", 1000)
        assert pair.decode.grant("1").offset + 1000 <= _BUFFER_BYTES
        assert pair.prefill.next("1") == Outcome("1")

    def test_bytes_and_notes_reach_their_own_request_in_any_order(self, pair: _Pair) -> None:
        sizes = {"none": 0, "odd": 1001, "large": 17 << 20, "small": 64}
        for end, order in ((pair.decode, 1), (pair.prefill, -1)):
            for sample, (name, size) in list(enumerate(sizes.items()))[::order]:
                meeting = pair.meeting(2**63 - 1, sample)
                end.transfer.open(Half(request_id=name, meeting=meeting, size=size, terms=_TERMS))
        sent = {name: pair.fill(name, size) for name, size in sizes.items()}
        for name in reversed(sent):
            pair.take(name, sent[name])

    def test_a_prefill_half_waits_for_the_other_and_for_room(self, pair: _Pair) -> None:
        size = _BUFFER_BYTES * 2 // 3
        pair.open(pair.prefill, 1, size)
        pair.open_both(2, size)
        second = pair.fill("2", size)
        assert not pair.prefill.has_news("1")
        pair.open(pair.decode, 1, size)
        time.sleep(0.05)
        assert not pair.prefill.has_news("1")
        pair.take("2", second)
        pair.take("1", pair.fill("1", size))

    def test_a_decode_half_waits_for_room(self, pair: _Pair) -> None:
        pair.open_both(1, _BUFFER_BYTES)
        first = pair.fill("1", _BUFFER_BYTES)
        pair.decode.grant("1")
        assert pair.prefill.next("1") == Outcome("1")
        pair.prefill.transfer.release("1", _LEFT)
        pair.open_both(2, 64)
        second = pair.fill("2", 64)
        time.sleep(0.05)
        is_intact = pair.decode.buffer.tobytes() == first
        assert is_intact
        pair.decode.transfer.release("1", _LEFT)
        pair.take("2", second)

    @pytest.mark.parametrize("leaver", ["prefill", "decode"])
    def test_a_half_that_ends_takes_the_other_with_it(self, pair: _Pair, leaver: str) -> None:
        one, other = (pair.prefill, pair.decode)[:: 1 if leaver == "prefill" else -1]
        pair.open(one, 1, 64)
        one.transfer.release("1", _LEFT)
        one.transfer.decline(pair.meeting(2), _LEFT)
        pair.open(other, 3, 64)
        pair.open_both(4, _BUFFER_BYTES)
        pair.prefill.grant("4")
        pair.open(other, 1, 64)
        pair.open(other, 2, 64)
        one.transfer.decline(pair.meeting(3), _LEFT)
        one.transfer.release("4", _LEFT)
        assert [other.setback(name) for name in "1234"] == [_LEFT] * 4
        pair.assert_nothing_is_held()

    def test_bytes_that_were_taken_back_are_never_granted(self, pair: _Pair) -> None:
        for room, delay in enumerate((0, 0.001, 0.004, 0.02)):
            pair.open_both(room, _BUFFER_BYTES)
            data = pair.fill(name := str(room), _BUFFER_BYTES)
            time.sleep(delay)
            pair.prefill.transfer.release(name, _LEFT)
            pair.open_both(100 + room, _BUFFER_BYTES)
            following = pair.fill(str(100 + room), _BUFFER_BYTES)
            if isinstance(pair.decode.next(name), Grant):
                is_intact = pair.decode.buffer.tobytes() == data
                assert is_intact
            pair.decode.transfer.release(name, _LEFT)
            pair.take(str(100 + room), following)

    def test_terms_that_differ_are_named_to_both(self, pair: _Pair) -> None:
        pair.open(pair.prefill, 1, 64)
        pair.open(pair.decode, 1, 64, {"page_size": "32"})
        for end in (pair.prefill, pair.decode):
            setback = end.setback("1")
            assert setback.reason != "abort"
            assert "page_size" in setback.message
        pair.assert_nothing_is_held()

    def test_a_room_holds_one_request_at_a_time(self, pair: _Pair) -> None:
        for _ in range(2):
            pair.open_both(1, 64)
            while not pair.prefill.has_news("1"):
                time.sleep(0.002)
            for end in (pair.prefill, pair.decode):
                end.transfer.open(
                    Half(request_id="again", meeting=pair.meeting(1), size=64, terms=_TERMS)
                )
                assert "in use" in end.setback("again").message
            pair.take("1", pair.fill("1", 64))

    def test_a_half_alone_times_out(self, connect: Callable[[float], _Pair]) -> None:
        self._need_a_peer()
        pair = connect(0.2)
        pair.open(pair.prefill, 1, 64)
        pair.open(pair.decode, 2, 64)
        assert "timeout" in pair.prefill.setback("1").message
        assert "timeout" in pair.decode.setback("2").message

    @pytest.mark.parametrize("lost", ["prefill", "decode"])
    def test_a_server_that_goes_fails_the_others_halves(self, pair: _Pair, lost: str) -> None:
        one, other = (pair.prefill, pair.decode)[:: 1 if lost == "prefill" else -1]
        pair.open_both(1, 64)
        pair.prefill.grant("1")
        one.transfer.close()
        assert other.setback("1").reason == "error"
