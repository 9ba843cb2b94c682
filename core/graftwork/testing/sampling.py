"""The suite for a `Sampler`. Seeds are fixed, so its statistical tests never fail by chance."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pytest
import torch
from torch import Tensor

from graftwork.api import Capability, Sampler, SamplerContext, SamplingBatch, SamplingTables
from graftwork.testing.tensors import TensorContract, Tensors

SMALL_VOCAB, LARGE_VOCAB = 53, 12_289
SIGNIFICANCE = 1e-5
STEPS = (0.3, 0.2, 0.15, 0.12, 0.1, 0.08)
TIES = (0.4, 0.15, 0.15, 0.15, 0.1)


@dataclass(frozen=True)
class Request:
    logits: Tensor
    """float32, on the host."""
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    position: int = 0

    @property
    def filtered(self) -> bool:
        return self.top_k is not None or self.top_p < 1 or self.min_p > 0

    def probabilities(self) -> Tensor:
        """What the contract says, in float64."""
        chances = (self.logits.double() / self.temperature).softmax(dim=0)
        ranked = chances.sort(descending=True).values
        num_likelier = torch.searchsorted(-ranked, -chances)
        mass_likelier = (ranked.cumsum(dim=0) - ranked)[num_likelier]
        kept = num_likelier < (self.top_k or len(chances))
        kept &= (mass_likelier < self.top_p) & (chances >= self.min_p * ranked[0])
        return chances * kept / chances[kept].sum()


# The leading probabilities, and filters that cut between them.
FILTERS: dict[str, tuple[Sequence[float], int | None, float, float]] = {
    "none": (STEPS, None, 1.0, 0.0),
    "top_k": (STEPS, 3, 1.0, 0.0),
    "top_p": (STEPS, None, 0.7, 0.0),
    "min_p": (STEPS, None, 1.0, 0.45),
    "top_p is not renormalized after top_k": (STEPS, 4, 0.6, 0.1),
    "top_p is not renormalized after min_p": (STEPS, 5, 0.6, 0.35),
    "top_k is the tightest": (STEPS, 2, 0.9, 0.1),
    "min_p is the tightest": (STEPS, 5, 0.9, 0.6),
    "top_k keeps ties": (TIES, 2, 1.0, 0.0),
    "top_p keeps ties": (TIES, None, 0.45, 0.0),
}


class Bench:
    def __init__(self, sampler: Sampler, tensors: Tensors) -> None:
        self.sampler, self.tensors = sampler, tensors
        self.vocab_size = sampler.context.vocab_size

    def logits(self, std: float = 1.0) -> Tensor:
        return torch.randn(self.vocab_size, generator=self.tensors.generator) * std

    def logits_led_by(self, leading: Sequence[float]) -> Tensor:
        """The first and last ids are among the leaders, and the rest share what is left."""
        rest = self.vocab_size - len(leading)
        logits = torch.full((self.vocab_size,), math.log((1 - sum(leading)) / rest))
        inner = (self.tensors.shuffled(self.vocab_size - 2) + 1).tolist()
        logits[[self.vocab_size - 1, 0, *inner][: len(leading)]] = torch.tensor(leading).log()
        return logits

    def mixture(self) -> list[Request]:
        """Greedy, unfiltered and filtered requests, two of each."""
        kinds = [
            (0, None, 1),
            (1, None, 1),
            (0.8, 20, 0.9),
            (0, 5, 1),
            (3, None, 1),
            (2, None, 0.5),
        ]
        return [
            Request(self.logits(), temperature, top_k, top_p, seed=seed, position=seed * 7)
            for seed, (temperature, top_k, top_p) in enumerate(kinds, self._random_seed())
        ]

    def batch(self, requests: Sequence[Request], *, hints: bool = True) -> SamplingBatch:
        """The requests take shuffled rows, and the tables have some to spare."""
        rows = self.tensors.shuffled(len(requests) + 2)[: len(requests)]

        def table(values: list[float], dtype: torch.dtype = torch.float32) -> Tensor:
            column = torch.zeros(len(requests) + 2, dtype=dtype)
            column[rows] = torch.tensor(values, dtype=dtype)
            return self.tensors.send(column)

        positions = torch.tensor([r.position for r in requests], dtype=torch.int32)
        return SamplingBatch(
            logits=self.tensors.send(torch.stack([r.logits for r in requests])),
            rows=self.tensors.send(rows),
            positions=self.tensors.send(positions),
            tables=SamplingTables(
                temperature=table([r.temperature for r in requests]),
                top_k=table([r.top_k or self.vocab_size for r in requests], torch.int32),
                top_p=table([r.top_p for r in requests]),
                min_p=table([r.min_p for r in requests]),
                seed=table([r.seed for r in requests], torch.int64),
            ),
            any_random=not hints or any(r.temperature > 0 for r in requests),
            any_filtered=not hints or any(r.filtered for r in requests),
        )

    def draw(self, requests: Sequence[Request], *, hints: bool = True) -> list[int]:
        batch = self.batch(requests, hints=hints)
        ids = self.tensors.fetch(self.sampler.sample(batch))
        assert (ids.dtype, ids.shape) == (torch.int32, (len(requests),))
        assert ((ids >= 0) & (ids < self.vocab_size)).all()
        given = torch.stack([request.logits for request in requests]).double()
        assert torch.allclose(self.tensors.fetch(batch.logits), given, 0, 0, equal_nan=True)
        return ids.tolist()

    def draw_many(self, request: Request, count: int) -> list[int]:
        """Neighbouring seeds at neighbouring positions, which a weak hash confuses."""
        return self.draw([replace(request, seed=i % 32, position=i // 32) for i in range(count)])

    def _random_seed(self) -> int:
        return int(self.tensors.shuffled(1000)[0])


def assert_fits(ids: Sequence[int], probabilities: Tensor) -> None:
    """Pearson's test, with rare tokens pooled first by id and then by probability."""
    counts = torch.bincount(torch.tensor(ids), minlength=len(probabilities))
    assert not counts[probabilities == 0].any(), "A token that is ruled out was drawn."
    for order in (torch.arange(len(counts)), probabilities.argsort(stable=True)):
        observed, expected = _pool(counts[order], probabilities[order] * len(ids))
        statistic = ((observed - expected).square() / expected).sum()
        freedom = torch.tensor(max(1, len(expected) - 1))
        assert torch.igammac(freedom / 2, statistic / 2) > SIGNIFICANCE, f"{observed} {expected}"


def _pool(observed: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    least = max(8.0, float(expected.sum()) / 30)
    bins = [[0.0, 0.0]]
    for seen, due in zip(observed.tolist(), expected.tolist(), strict=True):
        if bins[-1][1] >= least:
            bins.append([0.0, 0.0])
        bins[-1] = [bins[-1][0] + seen, bins[-1][1] + due]
    pooled = torch.tensor(bins)
    if len(pooled) > 1 and pooled[-1, 1] < least:
        pooled = torch.cat([pooled[:-2], pooled[-2:].sum(dim=0, keepdim=True)])
    return pooled[:, 0], pooled[:, 1]


class SamplerContract(TensorContract):
    kind = "sampler"
    draws: ClassVar[int] = 2048
    """The batch size of a statistical test. With the large vocabulary it is an eighth of this."""

    @pytest.fixture(params=[SMALL_VOCAB, LARGE_VOCAB])
    def bench(self, request: pytest.FixtureRequest, tensors: Tensors) -> Bench:
        return self._bench(tensors, request.param)

    @pytest.mark.parametrize("hints", [True, False])
    def test_greedy_takes_the_lowest_id_among_equals(self, bench: Bench, hints: bool) -> None:
        last = bench.vocab_size - 1
        winners = [[0], [last], [last // 2, last // 2 + 1, last], [3, last - 1]]
        logits = [(bench.logits() - 50).index_fill(0, torch.tensor(ids), -20) for ids in winners]
        requests = [Request(row, temperature=0, seed=5) for row in logits]
        assert bench.draw(requests, hints=hints) == [ids[0] for ids in winners]

    def test_draw_ignores_batch_row_and_hints(self, bench: Bench) -> None:
        requests = bench.mixture()
        together = bench.draw(requests)
        assert bench.draw(requests[::-1]) == together[::-1]
        assert [bench.draw([request])[0] for request in requests] == together
        assert self._bench(bench.tensors, bench.vocab_size).draw(requests) == together

    def test_masks_forbid_just_their_tokens_in_just_their_rows(self, bench: Bench) -> None:
        tensors, vocab, indices = bench.tensors, bench.vocab_size, torch.tensor([4, 0, 2])
        logits = torch.randn(5, vocab, generator=tensors.generator)
        allowed = torch.rand(3, -(-vocab // 32) * 32, generator=tensors.generator) < 0.5
        masks = np.packbits(allowed.numpy(), axis=1, bitorder="little").view(np.int32)
        expected = logits.double()
        expected[indices] = expected[indices].masked_fill(~allowed[:, :vocab], -math.inf)
        on_device = tensors.send(logits)
        bench.sampler.mask(on_device, tensors.send(indices), tensors.platform.upload(masks))
        assert torch.equal(tensors.fetch(on_device), expected)

    def test_global_generator_is_left_alone(self, bench: Bench) -> None:
        before = torch.get_rng_state()
        bench.draw(bench.mixture())
        assert torch.equal(torch.get_rng_state(), before)

    @pytest.mark.parametrize(
        ("seed_step", "position_step"), [(1, 0), (0, 1), (2**32, 0), (2**48, 0), (1, -1), (1, 1)]
    )
    def test_every_seed_and_position_draws_afresh(
        self, tensors: Tensors, seed_step: int, position_step: int
    ) -> None:
        bench = self._bench(tensors, SMALL_VOCAB)
        request = Request(bench.logits())
        requests = [
            replace(request, seed=i * seed_step, position=100_000 + i * position_step)
            for i in range(self.draws // 4)
        ]
        assert_fits(bench.draw(requests), request.probabilities())

    def test_consecutive_draws_are_independent(self, tensors: Tensors) -> None:
        bench = self._bench(tensors, SMALL_VOCAB)
        request = Request(torch.where(torch.arange(SMALL_VOCAB) < 3, 0.0, -math.inf))
        ids = bench.draw([replace(request, seed=2**63 - 1, position=i) for i in range(self.draws)])
        pairs = [3 * first + second for first, second in zip(ids[::2], ids[1::2], strict=False)]
        assert_fits(pairs, torch.full((9,), 1 / 9))

    @pytest.mark.parametrize("case", FILTERS)
    def test_filters_apply_after_temperature(self, tensors: Tensors, case: str) -> None:
        bench = self._bench(tensors, SMALL_VOCAB)
        leading, top_k, top_p, min_p = FILTERS[case]
        request = Request(bench.logits_led_by(leading) * 0.5 + 3, 0.5, top_k, top_p, min_p)
        assert_fits(bench.draw_many(request, self.draws), request.probabilities())

    @pytest.mark.parametrize(
        ("top_k", "top_p", "min_p"), [(None, 1, 0), (3000, 1, 0), (None, 0.6, 0), (None, 1, 0.1)]
    )
    def test_large_vocabulary(
        self, tensors: Tensors, top_k: int | None, top_p: float, min_p: float
    ) -> None:
        bench = self._bench(tensors, LARGE_VOCAB)
        request = Request(bench.logits(std=1.5), 1.3, top_k, top_p, min_p)
        assert_fits(bench.draw_many(request, self.draws // 8), request.probabilities())

    def test_large_vocabulary_is_read_to_both_ends(self, tensors: Tensors) -> None:
        bench = self._bench(tensors, LARGE_VOCAB)
        request = Request(bench.logits_led_by(STEPS), top_k=3)
        assert_fits(bench.draw_many(request, self.draws // 8), request.probabilities())

    def test_extremes_leave_only_the_likeliest_token(self, bench: Bench) -> None:
        logits = bench.logits(std=3)
        best = int(logits.argmax())
        biased = logits.index_fill(0, torch.tensor(best), 1e9)
        requests = [
            Request(logits, temperature=1e-6),
            Request(logits, temperature=1e-6, top_k=5, top_p=0.9, min_p=0.1),
            Request(logits, top_p=1e-9),
            Request(logits, min_p=1),
            Request(logits, temperature=100, top_k=1),
            Request(biased),
            Request(biased, temperature=1e-6),
            Request(biased, temperature=1e-6, top_p=0.5),
            Request(biased - 2e9, temperature=1e-6, top_k=3),
        ]
        ids = bench.draw([replace(r, seed=seed) for seed, r in enumerate(requests)])
        assert ids == [best] * len(requests)

    @pytest.mark.parametrize("filtered", [False, True])
    def test_masked_tokens_are_never_drawn(self, bench: Bench, filtered: bool) -> None:
        allowed = [bench.vocab_size // 2, bench.vocab_size - 2]
        logits = torch.full((bench.vocab_size,), -math.inf)
        logits[allowed] = -30.0
        request = Request(logits, top_k=10, top_p=0.999) if filtered else Request(logits)
        temperatures = [0, 1e-6, 1, 1e6] * 6
        ids = bench.draw(
            [replace(request, temperature=t, seed=i) for i, t in enumerate(temperatures)]
        )
        assert set(ids) == set(allowed)

    def test_broken_rows_give_valid_ids_and_harm_no_other(self, bench: Bench) -> None:
        healthy = bench.mixture()
        broken = [
            replace(request, logits=torch.full_like(request.logits, value))
            for value in (math.nan, -math.inf)
            for request in healthy[:3]
        ]
        assert bench.draw(broken + healthy)[len(broken) :] == bench.draw(healthy)
        assert len(bench.draw(broken[:1]) + bench.draw(broken[:2])) == 3  # With the other hints.

    def test_replay_reads_new_inputs(self, bench: Bench) -> None:
        self.skip_unless_declared(Capability.RECORDABLE)
        if not (recorder := bench.tensors.platform.recorder):
            pytest.skip(f"{self.device} has no recorder.")
        batch = bench.batch(bench.mixture())
        bench.sampler.sample(batch)
        replay = recorder.record(lambda: bench.sampler.sample(batch))
        for _ in range(2):
            requests = bench.mixture()[::-1]
            for fixed, new in zip(_buffers(batch), _buffers(bench.batch(requests)), strict=True):
                fixed.copy_(new)
            assert bench.tensors.fetch(replay()).tolist() == bench.draw(requests)

    def test_deterministic_draws_survive_any_split(self, bench: Bench) -> None:
        self.skip_unless_declared(Capability.DETERMINISTIC)
        requests = [request for _ in range(3) for request in bench.mixture()]
        parts = [requests[:1], requests[1:2], requests[2:5], requests[5:]]
        assert [token for part in parts for token in bench.draw(part)] == bench.draw(requests)

    def _bench(self, tensors: Tensors, vocab_size: int) -> Bench:
        context = SamplerContext(platform=tensors.platform, vocab_size=vocab_size)
        return Bench(self.build(context), tensors)


def _buffers(batch: SamplingBatch) -> list[Tensor]:
    return [batch.logits, batch.rows, batch.positions, *vars(batch.tables).values()]
