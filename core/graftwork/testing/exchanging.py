"""The suite for token exchanges. Its ranks are threads."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor

from graftwork.api import ExchangeContext, Ranks, RoutedTokens, TokenExchange
from graftwork.testing.base import Contract

_SIZE, _NUM_EXPERTS, _TOP_K, _WIDTH = 4, 7, 2, 6
_WHOLE = [range(1), range(1, 3), range(3, 5), range(5, 7)]
_HALVED = [range(3), range(3), range(3, 7), range(3, 7)]


class _Threads(Ranks):
    def __init__(self, rank: int, table: list[Any], barrier: threading.Barrier) -> None:
        self.rank, self.size = rank, len(table)
        self._table = table
        self._barrier = barrier
        self.shapes: list[tuple[int, ...]] = []
        """Of all that it has been given."""

    @classmethod
    def group(cls, size: int) -> list["_Threads"]:
        table, barrier = [None] * size, threading.Barrier(size, timeout=30)
        return [cls(rank, table, barrier) for rank in range(size)]

    def all_reduce(self, tensor: Tensor) -> None:
        tensor.copy_(torch.stack(list(self.all_gather(tensor))).sum(0))

    def all_gather(self, tensor: Tensor) -> Sequence[Tensor]:
        parts = [whole for [whole] in self._share(tensor, [len(tensor)])]
        assert all(part.shape == tensor.shape for part in parts)
        return parts

    def all_to_all(self, tensor: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        parts = [pieces[self.rank] for pieces in self._share(tensor, sent)]
        assert list(map(len, parts)) == list(received)
        return torch.cat(parts)

    def _share(self, tensor: Tensor, sizes: Sequence[int]) -> list[Sequence[Tensor]]:
        assert tensor.is_contiguous()
        self.shapes.append(tuple(tensor.shape))
        self._table[self.rank] = tensor.clone().split_with_sizes(list(sizes))
        self._barrier.wait()
        shared = self._table.copy()
        self._barrier.wait()
        return shared


def _compute(held: range, part: float, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Expert `i` multiplies by `i + 1`."""
    is_held = (ids >= held.start) & (ids < held.stop)
    return (x * ((ids + 1) * weights * is_held).sum(1, keepdim=True) * part).to(x.dtype)


def _batch(seed: int, count: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    rand = partial(torch.rand, generator=torch.Generator().manual_seed(seed))
    ids = rand(count, _NUM_EXPERTS).argsort(1)[:, :_TOP_K].int().contiguous()
    return rand(count, _WIDTH).to(dtype), ids, rand(count, _TOP_K)


class ExchangeContract(Contract):
    kind = "exchange"

    def _check(
        self, batches: Sequence[tuple[Tensor, Tensor, Tensor]], held: list[range], may_wait: bool
    ) -> list[list[tuple[int, ...]]]:
        """Each run of ranks brings one of the batches. Returns the shapes that each rank sent."""
        run = _SIZE // len(batches)
        ranks = _Threads.group(_SIZE)
        twins = [twin for _ in batches for twin in _Threads.group(run)]
        exchanges: list[TokenExchange] = [
            self.build(ExchangeContext(ranks=one, twins=twin if run > 1 else None))
            for one, twin in zip(ranks, twins, strict=True)
        ]
        if not (may_wait or exchanges[0].recordable):
            pytest.skip("It is never recorded.")

        def work(rank: int) -> Tensor:
            x, ids, weights = (tensor.clone() for tensor in batches[rank // run])
            compute = partial(_compute, held[rank], 1 / held.count(held[rank]))
            return exchanges[rank].run(
                RoutedTokens(
                    x=x, ids=ids, weights=weights, held=held, compute=compute, may_wait=may_wait
                )
            )

        with ThreadPoolExecutor(_SIZE) as threads:
            results = list(threads.map(work, range(_SIZE)))
        for rank, result in enumerate(results):
            expected = _compute(range(_NUM_EXPERTS), 1, *batches[rank // run])
            torch.testing.assert_close(result, expected, equal_nan=True)
        return [one.shapes for one in ranks]

    @pytest.mark.parametrize("may_wait", [False, True])
    @pytest.mark.parametrize("held", [_WHOLE, _HALVED], ids=["whole", "halved"])
    @pytest.mark.parametrize(("num_batches", "count"), [(1, 1), (1, 9), (2, 5), (4, 3)])
    def test_each_token_gets_the_sum_of_its_experts(
        self, num_batches: int, count: int, held: list[range], may_wait: bool
    ) -> None:
        batches = [_batch(seed, count, torch.float32) for seed in range(num_batches)]
        self._check(batches, held, may_wait)

    @pytest.mark.parametrize("may_wait", [False, True])
    def test_padding_and_idle_ranks_spoil_nothing(self, may_wait: bool) -> None:
        busy, idle = (_batch(seed, 3, torch.bfloat16) for seed in range(2))
        busy[0][-1] = torch.nan
        idle[1].fill_(-1)
        self._check([busy, idle], _WHOLE, may_wait)

    def test_in_a_recorded_step_no_size_depends_on_the_routing(self) -> None:
        spread, lopsided = ([_batch(seed, 6, torch.float32) for seed in range(2)] for _ in range(2))
        for _, ids, _ in lopsided:
            ids.copy_(torch.tensor([1, 2]))
        assert self._check(spread, _WHOLE, False) == self._check(lopsided, _WHOLE, False)
