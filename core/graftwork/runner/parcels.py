"""Copies a prompt's pages between the KV pools and a transfer's buffer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graftwork.api import SideWork
from graftwork.runner.runner import Runner

_PIECE_BYTES = 32 << 20
"""Bounds the device memory that a copy takes."""
_WORDS = {8: torch.int64, 4: torch.int32, 1: torch.uint8}
"""As plain words, pages of every dtype move alike, and wide ones move fastest."""


class _Ranks(Protocol):
    rank: int

    def all_gather(self, tensor: Tensor) -> Sequence[Tensor]: ...

    def broadcast(self, tensor: Tensor) -> None: ...


@dataclass(frozen=True)
class _Pool:
    words: Tensor
    """`[pages, page_size, heads, words]`"""
    ranks: _Ranks | None
    """Those that have it."""
    heads: Sequence[range]
    """Those of each rank, in order. Neighbours may hold copies of the same."""

    @property
    def page_shape(self) -> tuple[int, int, int]:
        """With each head once."""
        return self.words.shape[1], self.heads[-1].stop, self.words.shape[3]


class Parcels:
    """A parcel is a prompt's pages from the model's first pool, then from its second, and so on.

    It has every layer and head once, so the two servers need not split them alike. Only the leader
    has a buffer. Every rank builds this at the same time.
    """

    def __init__(self, runner: Runner) -> None:
        self._platform, context = runner.platform, runner.model.context
        ranks, pools = cast(_Ranks | None, context.ranks), []
        for spec, layer in zip(context.attention_layers, runner.attention.kv, strict=True):
            if spec.value_dim:  # Latent, and whole on each rank.
                pools.append(_Pool(layer.keys, ranks, [range(spec.num_kv_heads)]))
            else:
                heads = self._everyones_heads(ranks, spec.first_kv_head, spec.num_kv_heads)
                pools += [_Pool(tensor, ranks, heads) for tensor in (layer.keys, layer.values)]
        # A drafter computes its KV again, but a head can't the features that it starts from.
        if (drafter := runner.drafter) and drafter.head:
            by_page = drafter.features_by_page
            features = by_page.view(len(by_page), -1, 1, drafter.head.hidden_size)
            pools.append(_Pool(features, None, [range(1)]))
        sizes = [pool.words[0, 0, 0].nbytes for pool in pools]
        [word] = context.least([next(w for w in _WORDS if not any(size % w for size in sizes))])
        self._pools = [replace(pool, words=pool.words.view(_WORDS[word])) for pool in pools]
        self._drafter = drafter
        self.shapes = [(*pool.page_shape[:2], pool.page_shape[2] * word) for pool in self._pools]
        """A page of each pool, as tokens, heads and bytes. A leader adds those of other stages."""
        self.buffer: NDArray[Any] | None = None
        self.launch: Callable[[list[int], list[Tensor], bool], SideWork] = self._launch_beside
        """Starts a `copy`."""

    @property
    def part_bytes(self) -> list[int]:
        """Those of a page in each pool."""
        return [tokens * heads * size for tokens, heads, size in self.shapes]

    @property
    def page_bytes(self) -> int:
        return sum(self.part_bytes)

    def save(self, pages: Sequence[int], offset: int) -> SideWork:
        return self.launch(list(pages), self._parts(offset, len(pages)), False)

    def load(self, pages: Sequence[int], offset: int, skipped: int) -> SideWork:
        parts = [part[skipped:] for part in self._parts(offset, len(pages))]
        if self._drafter:
            self._drafter.forget(list(pages[skipped:]))
        work = self.launch(list(pages[skipped:]), parts, True)
        work.join()
        return work

    def copy(self, pages: list[int], parts: list[Tensor] | None, inbound: bool) -> None:
        """For this stage, whose first rank has `parts`: host bytes, a row for each page."""
        if not pages:
            return
        index = self._platform.upload(np.array(pages, np.int64))
        copy = _scatter if inbound else _gather
        for number, pool in enumerate(self._pools):
            shape, words = pool.page_shape, pool.words
            host = parts[number].view(words.dtype).view(-1, *shape) if parts else None
            for piece in _pieces(len(pages), int(np.prod(shape)) * words.itemsize):
                copy(pool, index[piece], None if host is None else host[piece])

    def _launch_beside(self, pages: list[int], parts: list[Tensor], inbound: bool) -> SideWork:
        return self._platform.launch_beside(partial(self.copy, pages, parts, inbound))

    def _parts(self, offset: int, count: int) -> list[Tensor]:
        if not count:
            return []
        assert self.buffer is not None
        sizes = [count * size for size in self.part_bytes]
        flat = torch.from_numpy(self.buffer[offset : offset + sum(sizes)])
        return [part.view(count, -1) for part in flat.split_with_sizes(sizes)]

    def _everyones_heads(self, ranks: _Ranks | None, first: int | None, count: int) -> list[range]:
        if not ranks:
            return [range(count)]
        own = self._platform.upload(np.array([-1 if first is None else first, count]))
        heads: list[range] = []
        for start, size in self._platform.download(torch.stack([*ranks.all_gather(own)])).wait():
            start = start if start >= 0 else sum(map(len, heads))
            heads.append(range(start, start + size))
        return heads


def _gather(pool: _Pool, index: Tensor, host: Tensor | None) -> None:
    own = pool.words.index_select(0, index)
    if pool.ranks and pool.heads[-1].start:
        padded = torch.nn.functional.pad(own, (0, 0, 0, max(map(len, pool.heads)) - own.shape[2]))
        shares = dict(zip(pool.heads, pool.ranks.all_gather(padded), strict=True))
        own = torch.cat([share[:, :, : len(heads)] for heads, share in shares.items()], dim=2)
    if host is not None:
        host.copy_(own, non_blocking=True)


def _scatter(pool: _Pool, index: Tensor, host: Tensor | None) -> None:
    whole = pool.words.new_empty(len(index), *pool.page_shape)
    if host is not None:
        whole.copy_(host, non_blocking=True)
    if pool.ranks:
        pool.ranks.broadcast(whole)
        if pool.heads[-1].start:
            whole = whole.narrow(2, pool.heads[pool.ranks.rank].start, pool.words.shape[2])
    pool.words.index_copy_(0, index, whole)


def _pieces(count: int, page_bytes: int) -> Iterator[slice]:
    step = max(1, _PIECE_BYTES // page_bytes)
    return (slice(start, start + step) for start in range(0, count, step))
