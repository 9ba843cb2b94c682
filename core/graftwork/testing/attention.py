"""The suite for an `AttentionBackend`, against float64 on the host.

Pages and rows are shuffled for every step, and all that a backend must not use holds NaN.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import get_args

import numpy as np
import pytest
import torch
from torch import Tensor

from graftwork.api import (
    AttentionBackend,
    AttentionBatch,
    AttentionContext,
    AttentionSpec,
    Capability,
    ConfigurationError,
    KVLayout,
    LayerKV,
    PageTable,
    Phase,
    SharedPrefix,
)
from graftwork.testing.formulas import plain_attention
from graftwork.testing.tensors import KV_DTYPES, TensorContract, Tensors

MAX_REQUESTS, MAX_TOKENS, MAX_LENGTH, POOL_TOKENS = 12, 384, 1280, 3072


def _spec(heads: int, kv_heads: int, head_dim: int, window: int | None = None) -> AttentionSpec:
    # Not the usual scale, and sharp enough that single keys matter in a long context.
    scale = 2 / math.sqrt(head_dim)
    return AttentionSpec(
        num_heads=heads, num_kv_heads=kv_heads, head_dim=head_dim, scale=scale, window=window
    )


SPECS_AND_PAGE_SIZES = {
    "9x3x64": (_spec(9, 3, 64), 16),
    "7x1x80-page1": (_spec(7, 1, 80), 1),
    "4x2x128": (_spec(4, 2, 128), 16),
    "2x2x16-window5-page1": (_spec(2, 2, 16, window=5), 1),
    "4x1x64-window70": (_spec(4, 1, 64, window=70), 16),
    "4x2x256-softcap": (replace(_spec(4, 2, 256), softcap=3.0), 16),
    "8x2x64-window70-sinks": (replace(_spec(8, 2, 64, window=70), sinks=True), 16),
    "16x1x576-latent512": (replace(_spec(16, 1, 576), value_dim=512), 16),
}

# Each request's cached and total length.
PREFILLS = {
    "one token": [(0, 1)],
    "page boundaries": [(0, 15), (0, 16), (0, 17), (15, 17), (16, 32), (31, 33), (32, 33)],
    "long among short": [(0, 3), (0, 270), (5, 7)],
    "long cached prefix": [(700, 719), (0, 2), (255, 256)],
}
DECODES = {
    "one token": [1],
    "page boundaries": [2, 5, 6, 15, 16, 17, 32, 33, 64, 65, 70, 71],
    "long among short": [3, MAX_LENGTH, 40, 257],
}


def _shared(start: int, end: int, *members: int) -> SharedPrefix:
    return SharedPrefix(start, end, np.array(members, dtype=np.intp))


SHARED_DECODES = {
    "one group": ([289, 300, 330], [_shared(0, 288, 0, 1, 2)]),
    "nested and unequal": (
        [420, 70, 385, 9, 273, 49, 350, 401, 290],
        [
            _shared(0, 272, 0, 2, 4, 6, 7, 8),
            _shared(0, 48, 1, 5),
            _shared(272, 336, 0, 2, 6, 7),
            _shared(336, 384, 2, 7),
        ],
    ),
}


@dataclass(frozen=True)
class Request:
    """Host tensors for all of a sequence. A step computes positions `start` to `end`."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    start: int
    end: int

    def expected(self, spec: AttentionSpec, sinks: Tensor | None) -> Tensor:
        keys, values = self.keys[: self.end], self.values[: self.end]
        return plain_attention(spec, self.queries[self.start : self.end], keys, values, sinks)


class Bench:
    """A backend with its page table and one layer's pool, which keep their addresses."""

    in_last_row = False
    """Whether every request is read from the pages of the last, as drafts are."""

    def __init__(self, backend: AttentionBackend, tensors: Tensors, *, hints: bool) -> None:
        self.backend, self.tensors, self._hints = backend, tensors, hints
        self.spec, self._page_size = backend.context.spec, backend.context.layout.page_size
        self._kv_dtype = backend.context.layout.dtype
        self.sinks = torch.arange(self.spec.num_heads).double() - 1.5 if self.spec.sinks else None
        self.kv = self.new_layer(self.sinks)

    def new_layer(self, sinks: Tensor | None) -> LayerKV:
        send, width = self.tensors.send, self.spec.value_dim
        keys = send(self._empty_pool()).to(self._kv_dtype)
        values = keys[..., :width] if width else keys.clone()
        return LayerKV(keys, values, None if sinks is None else send(sinks))

    def new_out(self, queries: Tensor) -> Tensor:
        return queries.new_full((*queries.shape[:2], self.spec.out_dim), math.nan)

    def request(self, start: int, end: int) -> Request:
        spec = self.spec
        queries, keys, values = (
            self.tensors.normal(end, heads, spec.head_dim)
            for heads in (spec.num_heads, spec.num_kv_heads, spec.num_kv_heads)
        )
        keys, values = (each.to(self._kv_dtype).double() for each in (keys, values))
        return Request(queries, keys, values, start, end)

    def decoding(
        self, lengths: Sequence[int], shared: Sequence[SharedPrefix] = ()
    ) -> list[Request]:
        requests = [self.request(length - 1, length) for length in lengths]
        for prefix in shared:
            first, *others = (requests[index] for index in prefix.members)
            span = slice(prefix.start, prefix.end)
            for other in others:
                other.keys[span], other.values[span] = first.keys[span], first.values[span]
        return requests

    def run(
        self, requests: Sequence[Request], shared: Sequence[SharedPrefix] = (), padding: int = 0
    ) -> Tensor:
        """One whole step. Returns its outputs without the padding."""
        self.prepare(requests, shared, padding)
        queries = self.queries(requests, padding)
        out = self.new_out(queries)
        self.backend.attend(queries, self.kv, out)
        return self.tensors.fetch(out[: len(out) - padding])

    def check(self, outputs: Tensor, requests: Sequence[Request]) -> None:
        expected = [request.expected(self.spec, self.sinks) for request in requests]
        self.tensors.assert_close(outputs, torch.cat(expected))

    def queries(self, requests: Sequence[Request], padding: int = 0) -> Tensor:
        real = torch.cat([request.queries[request.start : request.end] for request in requests])
        filler = real.new_full((padding, *real.shape[1:]), math.nan)
        return self.tensors.send(torch.cat([real, filler]))

    def prepare(
        self, requests: Sequence[Request], shared: Sequence[SharedPrefix] = (), padding: int = 0
    ) -> Hashable:
        table = self.backend.context.page_table
        rows = self.tensors.shuffled(MAX_REQUESTS)[: len(requests)].numpy()
        for row, pages in zip(rows, self._fill_pool(requests, shared), strict=True):
            table.host[row, : len(pages)] = pages.numpy()
        self.tensors.platform.upload(table.host, into=table.device)
        batch = AttentionBatch(
            rows=np.full_like(rows, rows[-1]) if self.in_last_row else rows,
            query_lens=np.array([r.end - r.start for r in requests], dtype=np.int32),
            kv_lens=np.array([r.end for r in requests], dtype=np.int32),
            num_padded=sum(r.end - r.start for r in requests) + padding,
            shared=shared if self._hints else (),
        )
        for array in (batch.rows, batch.query_lens, batch.kv_lens):
            array.flags.writeable = False
        variant = self.backend.prepare(batch)
        table.host.fill(0)  # It is only promised during `prepare`.
        return variant

    def _fill_pool(
        self, requests: Sequence[Request], shared: Sequence[SharedPrefix]
    ) -> list[Tensor]:
        """Store the requests' keys and values, and return their pages."""
        size, keys, values = self._page_size, self._empty_pool(), self._empty_pool()
        counts = [math.ceil(request.end / size) for request in requests]
        free = self.tensors.shuffled(len(keys) - 1) + 1
        pages = list(torch.split(free[: sum(counts)], counts))
        for prefix in shared:
            span = slice(prefix.start // size, prefix.end // size)
            for member in prefix.members[1:]:
                pages[member][span] = pages[prefix.members[0]][span]
        for request, own in zip(requests, pages, strict=True):
            positions = torch.arange(request.end)
            slots = own[positions // size], positions % size
            keys[slots], values[slots] = request.keys[positions], request.values[positions]
        self.kv.keys.copy_(self.tensors.send(keys))
        if not self.spec.value_dim:
            self.kv.values.copy_(self.tensors.send(values))
        return pages

    def _empty_pool(self) -> Tensor:
        size, spec = self._page_size, self.spec
        shape = (POOL_TOKENS // size, size, spec.num_kv_heads, spec.head_dim)
        return torch.full(shape, math.nan, dtype=torch.float64)


@pytest.mark.parametrize("shape", SPECS_AND_PAGE_SIZES)
class AttentionContract(TensorContract):
    """A shape or phase that the constructor refuses with `ConfigurationError` is skipped.

    So is a shape that needs a capability which the provider doesn't declare.
    """

    kind = "attention"

    def test_it_does_not_refuse_everything(self, tensors: Tensors, shape: str) -> None:
        for other, phase in product((shape, *SPECS_AND_PAGE_SIZES), get_args(Phase)):
            with suppress(pytest.skip.Exception):
                self._bench(tensors, other, phase)
                return
        pytest.fail("It refuses every shape, so the other tests have shown nothing.")

    @pytest.mark.parametrize("case", PREFILLS)
    def test_prefill(self, tensors: Tensors, shape: str, case: str) -> None:
        bench = self._bench(tensors, shape, "prefill")
        requests = [bench.request(*lengths) for lengths in PREFILLS[case]]
        bench.check(bench.run(requests), requests)

    @pytest.mark.parametrize("case", DECODES)
    def test_decode(self, tensors: Tensors, shape: str, case: str) -> None:
        bench = self._bench(tensors, shape, "decode")
        requests = bench.decoding(DECODES[case])
        bench.check(bench.run(requests), requests)

    @pytest.mark.parametrize("case", SHARED_DECODES)
    def test_decode_with_shared_pages(self, tensors: Tensors, shape: str, case: str) -> None:
        bench = self._bench(tensors, shape, "decode")
        lengths, shared = SHARED_DECODES[case]
        requests = bench.decoding(lengths, shared)
        bench.check(bench.run(requests, shared, padding=1), requests)

    def test_drafts_decode_from_one_row(self, tensors: Tensors, shape: str) -> None:
        bench = self._bench(tensors, shape, "decode")
        bench.in_last_row, whole = True, bench.request(0, 98)
        requests = [replace(whole, start=end - 1, end=end) for end in range(95, 99)]
        shared = [_shared(0, 80, 0, 1, 2, 3)]
        bench.check(bench.run(requests, shared, padding=1), requests)

    @pytest.mark.parametrize("phase", ["prefill", "decode"])
    def test_padded_steps_in_a_row(self, tensors: Tensors, shape: str, phase: Phase) -> None:
        """Nothing of a larger step may linger in the padding of a smaller one."""
        bench = self._bench(tensors, shape, phase)
        count = 1 if phase == "decode" else 3
        for lengths in ([40, 7, 90, 18], [21]):
            requests = [bench.request(length - count, length) for length in lengths]
            bench.check(bench.run(requests, padding=5 - len(lengths)), requests)

    @pytest.mark.parametrize("phase", ["prefill", "decode"])
    def test_one_prepare_serves_every_layer(
        self, tensors: Tensors, shape: str, phase: Phase
    ) -> None:
        bench = self._bench(tensors, shape, phase)
        requests = [bench.request(end - (1 if phase == "decode" else 4), end) for end in (20, 4)]
        bench.prepare(requests)
        queries = bench.queries(requests)
        first, second = bench.new_out(queries), bench.new_out(queries)
        sinks = None if bench.sinks is None else bench.sinks.flip(0)
        other = bench.new_layer(sinks)
        other.values.copy_(-bench.kv.values)
        other.keys.copy_(-bench.kv.keys)
        bench.backend.attend(queries, bench.kv, first)
        bench.backend.attend(queries, other, second)
        bench.check(tensors.fetch(first), requests)
        negated = [replace(r, keys=-r.keys, values=-r.values) for r in requests]
        expected = torch.cat([request.expected(bench.spec, sinks) for request in negated])
        tensors.assert_close(tensors.fetch(second), expected)

    @pytest.mark.parametrize("kv_dtype", KV_DTYPES)
    def test_prefill_from_a_narrow_pool(self, tensors: Tensors, shape: str, kv_dtype: str) -> None:
        bench = self._bench(tensors, shape, "prefill", kv_dtype=kv_dtype)
        requests = [bench.request(*lengths) for lengths in [(0, 1), (15, 17), (70, 79)]]
        bench.check(bench.run(requests), requests)

    @pytest.mark.parametrize("kv_dtype", KV_DTYPES)
    def test_decode_from_a_narrow_pool(self, tensors: Tensors, shape: str, kv_dtype: str) -> None:
        bench = self._bench(tensors, shape, "decode", kv_dtype=kv_dtype)
        shared = [_shared(0, 80, 0, 2)]
        requests = bench.decoding([81, 5, 200], shared)
        bench.check(bench.run(requests, shared, padding=1), requests)

    def test_replay_follows_prepare(self, tensors: Tensors, shape: str) -> None:
        self.skip_unless_declared(Capability.RECORDABLE)
        if not (recorder := tensors.platform.recorder):
            pytest.skip(f"{self.device} has no recorder.")
        bench = self._bench(tensors, shape, "decode")
        queries = bench.queries(bench.decoding([1] * MAX_REQUESTS))
        out = bench.new_out(queries)
        attend = partial(bench.backend.attend, queries, bench.kv, out)
        replays: dict[Hashable, Callable[[], None]] = {}
        steps = [*((lengths, []) for lengths in DECODES.values()), *SHARED_DECODES.values()]
        for lengths, shared in [*steps, *reversed(steps)]:
            requests, padding = bench.decoding(lengths, shared), MAX_REQUESTS - len(lengths)
            variant = bench.prepare(requests, shared, padding)
            queries.copy_(bench.queries(requests, padding))
            if variant not in replays:
                attend()
                replays[variant] = recorder.record(attend)
            out.fill_(math.nan)
            replays[variant]()
            bench.check(tensors.fetch(out[: len(lengths)]), requests)

    def test_deterministic_prefill_ignores_batch_and_chunks(
        self, tensors: Tensors, shape: str
    ) -> None:
        bench = self._bench(tensors, shape, "prefill", deterministic=True)
        request = bench.request(0, 150)
        whole = bench.run([request])
        bench.check(whole, [request])
        others = [bench.request(600, 603), bench.request(0, 20)]
        for start, end in [(0, 1), (1, 18), (18, 81), (81, 149), (149, 150)]:
            outputs = bench.run([*others, replace(request, start=start, end=end)], padding=2)
            assert torch.equal(outputs[start - end :], whole[start:end]), f"{start}:{end} differs."

    def test_deterministic_decode_ignores_the_batch(self, tensors: Tensors, shape: str) -> None:
        bench = self._bench(tensors, shape, "decode", deterministic=True)
        lengths, shared = SHARED_DECODES["nested and unequal"]
        requests = bench.decoding(lengths, shared)
        together = bench.run(requests, shared, padding=3)
        bench.check(together, requests)
        for index in (2, 3, 5):
            assert torch.equal(bench.run([requests[index]])[0], together[index])

    def test_deterministic_phases_agree(self, tensors: Tensors, shape: str) -> None:
        prefill = self._bench(tensors, shape, "prefill", deterministic=True)
        decode = self._bench(tensors, shape, "decode", deterministic=True)
        for start, end in [(0, 18), (560, 580)]:
            request = prefill.request(start, end)
            positions = [start, start + 15, start + 16, end - 1]
            decoded = decode.run([replace(request, start=p, end=p + 1) for p in positions])
            assert torch.equal(decoded, prefill.run([request])[[p - start for p in positions]])

    def _bench(
        self,
        tensors: Tensors,
        shape: str,
        phase: Phase,
        *,
        deterministic: bool = False,
        kv_dtype: str | None = None,
    ) -> Bench:
        if kv_dtype:
            self.skip_unless_declared(Capability.KV_DTYPES)
        if deterministic:
            self.skip_unless_declared(Capability.DETERMINISTIC)
        spec, page_size = SPECS_AND_PAGE_SIZES[shape]
        for capability in spec.needs:
            self.skip_unless_declared(capability)
        table = np.zeros((MAX_REQUESTS, MAX_LENGTH // page_size), dtype=np.int32)
        context = AttentionContext(
            platform=tensors.platform,
            phase=phase,
            spec=spec,
            dtype=tensors.dtype,
            layout=KVLayout(page_size=page_size, dtype=getattr(torch, kv_dtype or self.dtype)),
            page_table=PageTable(tensors.platform.upload(table), table),
            max_requests=MAX_REQUESTS,
            max_tokens=MAX_TOKENS if phase == "prefill" else MAX_REQUESTS,
            deterministic=deterministic,
        )
        hints = self.declares(Capability.SHARED_PREFIXES)  # Fails if the provider is missing.
        try:
            backend = self.build(context)
        except ConfigurationError as refusal:
            pytest.skip(str(refusal))
        return Bench(backend, tensors, hints=hints)
