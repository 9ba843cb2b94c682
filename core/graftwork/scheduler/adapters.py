"""Holds a request out of the plan until its adapter is on the device."""

from graftwork.api import LoraBackend, QueueView, RequestError
from graftwork.scheduler.admission import Admitter
from graftwork.scheduler.gate import Gate
from graftwork.scheduler.request import Request
from graftwork.transport.messages import Ending, RequestSpec


class AdapterNames:
    """The first `Prerequisite`: a name means the adapter that had it when the request arrived."""

    def __init__(self, backend: LoraBackend, digests: dict[str, str]) -> None:
        self._backend = backend
        self.digests = digests
        """By the id of each request that has acquired an adapter."""
        self._refused: dict[str, Ending | None] = {}

    @property
    def busy(self) -> bool:
        return bool(self._refused)

    def prepare(self, spec: RequestSpec) -> bool:
        if spec.adapter:
            try:
                self.digests[spec.id] = self._backend.acquire(spec.id, spec.adapter)
            except RequestError as error:
                self._refused[spec.id] = Ending("invalid", str(error))
        return spec.id not in self._refused

    def take_prepared(self) -> list[tuple[str, Ending | None]]:
        refused, self._refused = self._refused, {}
        return list(refused.items())

    def forget(self, spec: RequestSpec) -> None:
        self._refused.pop(spec.id, None)
        if self.digests.pop(spec.id, None) is not None:
            self._backend.release(spec.id)


class AdapterSlots:
    """The last `Prerequisite`, so that no slot is kept for a request that can't start."""

    def __init__(
        self, backend: LoraBackend, names: AdapterNames, admitter: Admitter, gate: Gate
    ) -> None:
        self._backend = backend
        self._names = names
        self._admitter = admitter
        self._gate = gate
        self._asking: set[str] = set()
        self._seen_starting: Request | None = None

    @property
    def busy(self) -> bool:
        return bool(self._asking)

    def prepare(self, spec: RequestSpec) -> bool:
        if spec.adapter:
            self._asking.add(spec.id)
            self._backend.ask_for_slot(spec.id)
        return not spec.adapter

    def take_prepared(self) -> list[tuple[str, Ending | None]]:
        if not self._asking or self._gate.stops:  # The slots' memory may be gone.
            return []
        admitter = self._admitter
        queue = QueueView(is_busy=bool(admitter.running), is_passed_over=self._is_passed_over)
        prepared = []
        for change in self._backend.advance(queue):
            request_id = change.request_id
            if change.slot is not None:
                request = admitter.held[request_id]
                request.adapter_slot = change.slot
                request.namespace = self._names.digests[request_id] + request.spec.cache_namespace
            elif not change.refusal:
                admitter.hold_again(request_id)
                self._asking.add(request_id)
                continue
            self._asking.remove(request_id)
            ending = Ending("invalid", change.refusal) if change.refusal else None
            prepared.append((request_id, ending))
        self._seen_starting = admitter.last_started
        return prepared

    def forget(self, spec: RequestSpec) -> None:
        self._asking.discard(spec.id)

    def _is_passed_over(self, request_id: str) -> bool:
        """Since the last step a later arrival has started, or nothing has in an empty engine."""
        admitter, started = self._admitter, self._admitter.last_started
        if not (request := admitter.waiting.get(request_id)):
            return False
        if started is None or started is self._seen_starting:
            return not admitter.running
        return started.arrival > request.arrival
