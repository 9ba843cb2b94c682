"""Adapters across ranks. The leader's backend decides; the others hold what it has in slots."""

import time
import uuid
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from graftwork.api import AdapterSource, LoraBackend, QueueView, RequestError, SlotChange
from graftwork.ranks.calls import explain
from graftwork.ranks.channel import Channel
from graftwork.ranks.messages import Load, Seat, Unload
from graftwork.scheduler.plan import StepPlan

_POLL_SECONDS = 0.001
_IDLE = QueueView(is_busy=False, is_passed_over=lambda _: False)


class LeadingAdapters(LoraBackend):
    def __init__(self, backend: LoraBackend, channel: Channel) -> None:
        super().__init__(backend.context)
        self._backend = backend
        self._channel = channel
        self._keys = {name: name for name in backend.loaded}
        self._used: dict[str, str] = {}
        """The key of each request's adapter."""
        self._seated: dict[int, str] = {}

    @property
    def loaded(self) -> Mapping[str, str]:
        return self._backend.loaded

    def load(self, source: AdapterSource) -> Callable[[], bool]:
        is_loaded = self._backend.load(source)

        def is_done() -> bool:
            if not is_loaded():
                return False
            key = uuid.uuid4().hex
            self._channel.send(Load(key, source.path))
            if refusals := self._channel.verdicts(None):
                self._channel.send(Unload(key))
                _wait(self._backend.unload(source.name))
                raise RequestError(explain(refusals))
            self._keys[source.name] = key
            return True

        return is_done

    def unload(self, name: str) -> Callable[[], bool]:
        is_unloaded, key = self._backend.unload(name), self._keys.pop(name)

        def is_done() -> bool:
            if done := is_unloaded():
                self._channel.send(Unload(key))
            return done

        return is_done

    def acquire(self, request_id: str, name: str) -> str:
        digest = self._backend.acquire(request_id, name)
        self._used[request_id] = self._keys[name]
        return digest

    def ask_for_slot(self, request_id: str) -> None:
        self._backend.ask_for_slot(request_id)

    def advance(self, queue: QueueView) -> Sequence[SlotChange]:
        changes = self._backend.advance(queue)
        for change in changes:
            key = self._used[change.request_id]
            if change.slot is not None and self._seated.get(change.slot) != key:
                self._seated[change.slot] = key
                self._channel.send(Seat(key, change.slot))
        return changes

    def release(self, request_id: str) -> None:
        del self._used[request_id]
        self._backend.release(request_id)

    def select(self, slots: NDArray[np.int32]) -> bool:
        return self._backend.select(slots)

    @property
    def buffers(self) -> Sequence[Tensor]:
        return self._backend.buffers

    def restore(self) -> None:
        self._backend.restore()

    def close(self) -> None:
        self._backend.close()


class FollowingAdapters:
    """Each of the leader's slots is a standing request here, so there is always room for it."""

    def __init__(self, backend: LoraBackend) -> None:
        self._backend = backend
        self._keys: dict[int, str] = {}
        """By the leader's slot, as are this rank's own slots."""
        self._slots = {-1: -1}

    def load(self, order: Load) -> None:
        _wait(self._backend.load(AdapterSource(name=order.key, path=order.path)))

    def seat(self, order: Seat) -> None:
        backend, holder = self._backend, str(order.slot)
        if order.slot in self._keys:
            backend.release(holder)
        backend.acquire(holder, order.key)
        self._keys[order.slot] = order.key
        backend.ask_for_slot(holder)
        while not (changes := backend.advance(_IDLE)):
            time.sleep(_POLL_SECONDS)
        [change] = changes
        if change.slot is None:
            raise RequestError(change.refusal)
        self._slots[order.slot] = change.slot

    def unload(self, order: Unload) -> None:
        for slot in [slot for slot, key in self._keys.items() if key == order.key]:
            del self._keys[slot]
            self._backend.release(str(slot))
        if order.key in self._backend.loaded:
            _wait(self._backend.unload(order.key))

    def translate(self, plan: StepPlan) -> None:
        for admission in plan.admissions:
            admission.adapter_slot = self._slots[admission.adapter_slot]


def _wait(is_done: Callable[[], bool]) -> None:
    while not is_done():
        time.sleep(_POLL_SECONDS)
