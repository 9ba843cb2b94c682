"""A platform that shows, on a CPU, the bugs of overlap and of recorded steps.

```python
deferred = Deferred()
engine = Engine(model_path=path, **deferred.keywords)
deferred.counters.reset()
...
assert deferred.counters.replays
```
"""

import functools
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch

from graftwork.api import (
    AttentionBackend,
    Capability,
    ConfigurationError,
    Download,
    Platform,
    PlatformDefaults,
    PlatformProvider,
    Provider,
    Recorder,
    SideWork,
    hookimpl,
)
from tests.support.launch_queue import Capture, LaunchQueue, immediately, poison


@dataclass
class Counters:
    replays: int = 0
    overlapped_replays: int = 0
    """Replays launched before an earlier download was waited for."""
    interrupts: int = 0
    padded_steps: int = 0
    """This and the next are counted by the `fixed` attention backend."""
    shared_spans: int = 0
    host_bytes: int = 0
    hidden_syncs: list[str] = field(default_factory=list)
    """The ops that waited for the device behind the platform's back, once it was sized."""

    def reset(self):
        """Forget the made-up steps of start-up, so that the counts are of real requests."""
        self.replays = self.overlapped_replays = self.interrupts = 0
        self.padded_steps = self.shared_spans = 0


class Deferred:
    """The plugin. Each engine needs its own."""

    def __init__(self):
        self.counters = Counters()

    @property
    def keywords(self):
        return {"plugins": [self], "device": "deferred", "in_process": True}

    @hookimpl
    def graftwork_platforms(self):
        yield PlatformProvider(
            "deferred",
            functools.partial(DeferredPlatform, counters=self.counters),
            capabilities={Capability.OVERLAP, Capability.MIXED_BATCHES, Capability.HOST_MEMORY},
            prefers={
                "attention": ["torch_native"],
                "decode_attention": ["fixed", "torch_native"],
                "kernels": ["torch"],
                "sampler": ["torch"],
            },
        )

    @hookimpl
    def graftwork_attention_backends(self):
        yield Provider(
            "fixed",
            functools.partial(FixedAttention, counters=self.counters),
            capabilities={
                Capability.RECORDABLE,
                Capability.SHARED_PREFIXES,
                Capability.SOFTCAP,
                Capability.SINKS,
                Capability.LATENT,
                Capability.KV_DTYPES,
            },
        )


class DeferredPlatform(Platform):
    """Runs launched work as late as the contract allows."""

    device = torch.device("cpu")
    defaults = PlatformDefaults(page_size=4, chunked_prefill_size=96, max_running_requests=16)

    def __init__(self, context, counters):
        super().__init__(context)
        self._queue = LaunchQueue()
        self._side = deque()
        self._counters = counters
        self.recorder = DeferredRecorder(self._queue, counters)

    @contextmanager
    def activate(self):
        with self._queue.installed():
            yield

    def choose_dtype(self, stored):
        return torch.float32

    def kv_budget(self, rehearse):
        # Loading may read values on the host. From here on nothing should.
        self._queue.syncs = self._counters.hidden_syncs
        rehearse()
        self.synchronize()
        return 128 << 20

    def allocate_on_host(self, size):
        self._counters.host_bytes += size
        return torch.frombuffer(bytearray(size), dtype=torch.uint8)

    def upload(self, array, into=None):
        self._refuse_while_recording("upload")
        with immediately():
            staged = torch.from_numpy(np.array(array))
        if into is None:
            return staged.clone()
        assert into.shape == staged.shape, f"Uploading {staged.shape} into {into.shape}."
        return into.copy_(staged)

    def download(self, tensor):
        self._refuse_while_recording("download")
        return DeferredDownload(self._queue, tensor)

    def launch_beside(self, work):
        self._refuse_while_recording("side work")
        main, self._queue.pending = self._queue.pending, self._side
        try:
            work()
        finally:
            self._queue.pending = main
        return DeferredSideWork(self._queue, self._side)

    def synchronize(self):
        self._queue.run()
        DeferredSideWork(self._queue, self._side).finish()

    def _refuse_while_recording(self, what):
        if self._queue.capture:
            raise RuntimeError(f"No replay would repeat this {what} in a recorded step.")


class DeferredDownload(Download):
    def __init__(self, queue, tensor):
        self._queue = queue
        self._tensor = tensor
        self._array = None
        queue.launch(self)

    def __call__(self):
        self._array = self._tensor.numpy().copy()

    def wait(self):
        self._queue.run(until=lambda: self._array is not None)
        return self._array


class DeferredSideWork(SideWork):
    """Runs where a step joins it, or else some steps late. It never makes a step run."""

    def __init__(self, queue, side):
        self._queue = queue
        self._side = side
        self._polls_left = 6
        self._has_run = False
        side.append(lambda: setattr(self, "_has_run", True))

    def finish(self):
        with immediately(), torch.inference_mode():
            while not self._has_run:
                self._side.popleft()()

    def is_done(self):
        self._polls_left -= 1
        if self._polls_left < 0:
            self.finish()
        return self._has_run

    def join(self):
        self._queue.launch(self.finish)


@dataclass
class Interrupt:
    work: object


class DeferredRecorder(Recorder):
    """As with CUDA graphs, recording runs nothing, and all recordings share their memory."""

    decode_sizes = (1, 4, 8)
    mixed_sizes = (8, 24, 64)

    def __init__(self, queue, counters):
        self._queue = queue
        self._counters = counters
        self._last_replayed = Capture()

    def record(self, step):
        capture = self._queue.capture = Capture()
        try:
            result = step()
        finally:
            self._queue.capture = None
        return functools.partial(self._replay, capture, result)

    def interrupt(self, work):
        assert self._queue.capture, "interrupt was called outside record."
        self._queue.launch(Interrupt(work))

    def _replay(self, capture, result):
        self._counters.replays += 1
        self._counters.overlapped_replays += any(
            isinstance(work, DeferredDownload) for work in self._queue.pending
        )
        stale, self._last_replayed = self._last_replayed.allocated, capture
        self._queue.launch(lambda: [poison(tensor) for tensor in stale])
        for work in capture.work:
            if isinstance(work, Interrupt):
                self._counters.interrupts += 1
                work.work()
            else:
                self._queue.launch(work)
        return result


class FixedAttention(AttentionBackend):
    """Decodes from fixed buffers. A shared span is read from the pages of its first member."""

    def __init__(self, context, counters):
        super().__init__(context)
        if context.phase != "decode":
            raise ConfigurationError("The fixed backend only decodes.")
        self._counters = counters
        self._max_pages = context.page_table.host.shape[1]
        self._owners = torch.zeros(context.max_tokens, self._max_pages, dtype=torch.int64)
        """For each request and page, the row of the page table to look it up in."""
        self._lengths = torch.zeros(context.max_tokens, dtype=torch.int32)

    def prepare(self, batch):
        count, padded, upload = len(batch.rows), batch.num_padded, self.context.platform.upload
        needed = -(-int(batch.kv_lens.max(initial=1)) // self.context.layout.page_size)
        # The variant: a recording made for one width is wrong for a larger one.
        self._width = min(1 << (needed - 1).bit_length(), self._max_pages)
        owners = np.zeros((padded, self._width), np.int64)
        owners[:count] = batch.rows[:, None]
        self._redirect_shared(batch, owners)
        upload(owners, self._owners[:padded, : self._width])
        upload(np.pad(batch.kv_lens, (0, padded - count)), self._lengths[:padded])
        self._counters.padded_steps += 0 < count < padded
        return self._width

    def _redirect_shared(self, batch, owners):
        page_size = self.context.layout.page_size
        covered = np.zeros_like(batch.kv_lens)
        for span in batch.shared:
            assert span.start % page_size == span.end % page_size == 0, f"{span} splits a page."
            assert (covered[span.members] == span.start).all(), f"{span} leaves a gap or overlaps."
            assert (span.end < batch.kv_lens[span.members]).all(), f"{span} holds a query."
            covered[span.members] = span.end
            pages = slice(span.start // page_size, span.end // page_size)
            owners[span.members, pages] = batch.rows[span.members[0]]
            self._counters.shared_spans += 1

    def attend(self, queries, kv, out):
        spec, count = self.context.spec, len(queries)
        pages = self.context.page_table.device.gather(0, self._owners[:count, : self._width])
        keys, values = (p[pages].flatten(1, 2).to(queries.dtype) for p in (kv.keys, kv.values))
        age = self._lengths[:count, None] - torch.arange(keys.shape[1])
        unseen = (age < 1) | (age > (spec.window or keys.shape[1]))
        grouped = queries.unflatten(1, (spec.num_kv_heads, -1))
        scores = grouped @ keys.permute(0, 2, 3, 1) * spec.scale
        if spec.softcap:
            scores = (scores / spec.softcap).tanh() * spec.softcap
        scores = scores.masked_fill(unseen[:, None, None], -torch.inf)
        # Padding sees nothing, so its output is NaN.
        weights = scores.softmax(-1)
        if spec.sinks:
            sinks = kv.sinks.view(spec.num_kv_heads, -1, 1)
            weights = weights * (scores.logsumexp(-1, keepdim=True) - sinks).sigmoid()
        values = values.masked_fill(unseen[:, :, None, None], 0)
        out.copy_((weights @ values.transpose(1, 2)).flatten(1, 2))
