"""The front end's side of the link: it tracks live requests and hands out what the loop reports."""

import itertools
import logging
import os
import queue
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from graftwork.api import EngineError, OverloadedError, RequestError, name_failure
from graftwork.api.urls import without_credentials
from graftwork.frontend.hosts import Host
from graftwork.frontend.jobs import Job, Sample, Waiter, wake
from graftwork.frontend.observers import Observers
from graftwork.transport.commands import Command, Update, UpdateFromDisk
from graftwork.transport.messages import (
    Abort,
    AbortNamed,
    Call,
    Failed,
    Figures,
    FromLoop,
    Outputs,
    Place,
    Placed,
    Progress,
    ReplicaChanged,
    Reply,
    RequestSpec,
    Submit,
    Timings,
    WeightsChanged,
    queue_is_full,
)
from graftwork.transport.sockets import OWNER

logger = logging.getLogger("graftwork")

_ERRORS = {"error": EngineError, "invalid": RequestError, "overloaded": OverloadedError}
_ABANDONED = {"type": "abort", "message": "The caller has left."}


class Client:
    """Safe from any thread. Its own thread reads the link, and at the end stops the host."""

    def __init__(
        self,
        host: Host,
        observers: Observers | None,
        *,
        model_path: str,
        weight_version: str,
        num_replicas: int,
        max_running: int,
        max_queued: int | None,
        max_image_bytes: int,
    ) -> None:
        self._host = host
        self._observers = observers
        self.is_shared = host.seat != OWNER
        """Whether other front ends may use the loop."""
        self.model_path = model_path
        self.weight_version = weight_version
        """Changed by the thread that reads the link, so exactly between two steps' outputs."""
        self._versions = dict.fromkeys(range(num_replicas), weight_version)
        """Each replica's, if there are several. They differ while an update is under way."""
        self.lost_replicas: dict[int, str] = {}
        """Replaced, never changed, so that any thread may read it."""
        self._max_running = max_running
        self._max_queued = max_queued
        self._max_image_bytes = max_image_bytes
        self._pid = os.getpid()
        self._closing = False
        self._dropped: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self._lock = threading.RLock()  # Guards sending, and all that follows.
        self._ended: str | None = None
        self._live: dict[str, tuple[Job, Sample]] = {}
        self._rids: set[str] = set()
        self._calls: dict[int, tuple[Command, Future[Any]]] = {}
        self._call_ids = itertools.count()
        self._reader = threading.Thread(target=self._run, name="graftwork-client", daemon=True)
        self._reader.start()

    @property
    def is_alive(self) -> bool:
        return not (self._ended or self._closing)

    def submit(self, job: Job, portions: Iterable[list[Sample]]) -> None:
        """Send each portion as it is made. If one is refused, the earlier ones are aborted."""
        self._check_process()
        seen: set[str] = set()
        try:
            for samples in portions:
                rids = {sample.rid for sample in samples}
                with self._lock:
                    self._catch_up()
                    if len(rids) < len(samples) or rids & seen or rids & self._rids:
                        raise RequestError("That rid is in use. Give each live request its own.")
                    self._check_room(len(samples))
                    self._check_pixels(samples)
                    if not job.extend(samples):
                        return
                    self._live.update((sample.spec.id, (job, sample)) for sample in samples)
                    self._rids |= rids
                    if self._observers:
                        self._observers.start(job, samples)
                    names = [(s.rid, s.group) for s in samples] if self.is_shared else []
                    self._host.link.send(Submit([sample.spec for sample in samples], names))
                seen |= rids
        except BaseException:
            self.cancel(job)
            raise

    def post(self, spec: RequestSpec) -> None:
        """Submit a request whose result nobody awaits."""
        with self._lock:
            if not self._ended:
                self._host.link.send(Submit([spec]))

    def call(self, command: Command) -> Future[Any]:
        """The future raises `RequestError` if the loop refuses."""
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()  # From now on only we can complete it.
        self._check_process()
        with self._lock:
            self._catch_up()
            call = Call(next(self._call_ids), command)
            try:
                self._host.link.send(call)
            except UnicodeError:
                raise RequestError("Names and paths must be valid Unicode.") from None
            self._calls[call.id] = command, future
        return future

    def abort(self, rid: str | None) -> None:
        """End the requests of that name, or all. Their callers get the output so far."""
        self._check_process()
        with self._lock:
            ids = [id_ for id_, (_, s) in self._live.items() if rid in (None, s.rid, s.group)]
            if ids:
                self._host.link.send(Abort(ids))
            # No request has an unprintable name, and no link can carry a lone surrogate.
            if self.is_shared and not self._ended and (rid or "").isprintable():
                self._host.link.send(AbortNamed(rid))

    def cancel(self, job: Job) -> None:
        """End a job that nobody will read any more."""
        waiter = job.discard()  # First, so that no portion is added after the abort.
        self._retire(job.samples, abort=True)
        if self._observers:
            self._observers.end(job.samples, _ABANDONED)
        wake([waiter])

    def cancel_soon(self, job: Job) -> None:
        """For finalizers, which may interrupt a thread that holds any lock."""
        self._dropped.put(job)

    def close(self) -> None:
        """Takes no lock, so it too may be called by a finalizer."""
        self._closing = True
        if threading.current_thread() is not self._reader:
            self._reader.join()

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise EngineError("An Engine can't be used after a fork. Build one in this process.")

    def _check_room(self, num_new: int) -> None:
        """Refuses before a stream starts. Only the loop knows when fewer than the most can run."""
        limit = self._max_queued
        if limit is None:
            return
        num_serving = len(self._versions) - len(self.lost_replicas)
        if len(self._live) + num_new > (self._max_running + limit) * num_serving:
            raise OverloadedError(queue_is_full(limit))

    def _check_pixels(self, new: list[Sample]) -> None:
        if not any(sample.spec.images for sample in new):
            return
        samples = itertools.chain(new, (sample for _, sample in self._live.values()))
        frames = {image.pixels for sample in samples for image in sample.spec.images}
        if sum(frame.data.nbytes for frame in frames) > self._max_image_bytes:
            raise OverloadedError(
                "The images and input_embeds of live requests leave no room for these "
                f"(max_image_memory_mb={self._max_image_bytes >> 20}). Try again later."
            )

    def _catch_up(self) -> None:
        """Make what is sent next follow the aborts of all streams dropped so far."""
        with self._lock:
            if self._ended:
                raise EngineError(self._ended)
            while not self._dropped.empty():
                self.cancel(self._dropped.get())

    def _retire(self, samples: Iterable[Sample], *, abort: bool) -> None:
        with self._lock:
            live = [sample for sample in samples if self._live.pop(sample.spec.id, None)]
            self._rids.difference_update(sample.rid for sample in live)
            if live and abort:
                self._host.link.send(Abort([sample.spec.id for sample in live]))

    def _run(self) -> None:
        try:
            while not self._closing:
                self._catch_up()
                for message in self._host.receive():
                    self._handle(message)
        except Exception as error:
            expected = isinstance(error, EngineError)
            logger.error("The engine has stopped. %s", error, exc_info=not expected)
            self._end(f"The engine has stopped. {error}")
            self._host.stop(patient=False)
        else:
            self._end("The engine has been shut down.")
            self._host.stop(patient=True)
        finally:
            if self._observers:
                self._observers.close()

    def _handle(self, message: FromLoop) -> None:
        match message:
            case Outputs():
                wake([self._advance(progress) for progress in message.progress])
            case Reply():
                self._answer(message)
            case Timings() if self._observers:
                self._observers.note(message.timings)
            case Figures() if self._observers:
                self._observers.report(message.figures)
            case WeightsChanged():
                self.weight_version = message.weight_version or self.weight_version
                self.model_path = without_credentials(message.model_path or self.model_path)
            case Placed():
                self._place(message.places)
            case ReplicaChanged(loss=str(loss)):
                self.lost_replicas = self.lost_replicas | {message.dp_rank: loss}
            case ReplicaChanged(weight_version=str(version)):
                self._versions[message.dp_rank] = version
            case Failed():
                raise EngineError(message.message)

    def _place(self, places: Iterable[Place]) -> None:
        for place in places:
            if found := self._live.get(place.id):
                found[1].report_replica(place.dp_rank)
                if self._observers:
                    self._observers.place(found[1])

    def _answer(self, reply: Reply) -> None:
        with self._lock:
            command, future = self._calls.pop(reply.id)
        if reply.refusal is not None:
            future.set_exception(RequestError(reply.refusal))
            return
        if isinstance(command, Update) and command.weight_version:
            self.weight_version = command.weight_version
        if isinstance(command, UpdateFromDisk):
            self.model_path = without_credentials(command.model_path)
        future.set_result(reply.value)

    def _advance(self, progress: Progress) -> Waiter | None:
        if not (found := self._live.get(progress.id)):
            return None
        job, sample = found
        if (ending := progress.ending) and ending.reason in _ERRORS:
            prefix = "The request failed: " if ending.reason == "error" else ""
            return self._fail(job, _ERRORS[ending.reason](prefix + ending.message))
        try:
            piece = sample.decoder.decode(progress)
        except RequestError as error:
            return self._fail(job, error)
        except Exception as error:
            logger.exception("The output of request %r can't be decoded.", sample.rid)
            message = f"Decoding the output failed with {name_failure(error)}: {error}"
            return self._fail(job, EngineError(message))
        if self._observers:
            self._observers.advance(sample, piece)
        if piece.finish_reason:
            # Before the caller hears of it, so that whatever it sends next follows the abort.
            self._retire([sample], abort=progress.ending is None)
        version = self.weight_version if sample.dp_rank is None else self._versions[sample.dp_rank]
        return job.publish(sample, piece, version)

    def _fail(self, job: Job, error: Exception) -> Waiter | None:
        with self._lock:
            self._retire(job.samples, abort=True)
            if self._observers:
                self._observers.end(job.samples, {"type": "error", "message": str(error)})
            return job.fail(error)

    def _end(self, reason: str) -> None:
        with self._lock:
            self._ended = reason
            jobs = {job for job, _ in self._live.values()}
            calls, self._calls, self._live = self._calls, {}, {}
        wake([self._fail(job, EngineError(reason)) for job in jobs])
        for _, future in calls.values():
            future.set_exception(EngineError(reason))
