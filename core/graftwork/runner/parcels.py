"""Copies a prompt's pages between the KV pools and a transfer's buffer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graftwork.api import LayerKV, Platform, SideWork

_PIECE_BYTES = 32 << 20
"""Bounds the device memory that a copy takes."""
_WORDS = (torch.int64, torch.int32, torch.uint8)
"""As plain words, pages of every dtype move alike, and wide ones move fastest."""


class _Ranks(Protocol):
    rank: int

    def all_gather(self, tensor: Tensor) -> Sequence[Tensor]: ...

    def broadcast(self, tensor: Tensor) -> None: ...


@dataclass(frozen=True)
class _Pool:
    words: Tensor
    """`[pages, page_size, heads, words]`"""
    heads: Sequence[int]
    """How many each rank has. Just one number if they all have the same heads."""

    @property
    def page_shape(self) -> tuple[int, int, int]:
        """With every rank's heads."""
        return self.words.shape[1], sum(self.heads), self.words.shape[3]

    @property
    def page_bytes(self) -> int:
        return int(np.prod(self.page_shape)) * self.words.itemsize


class _InOrder(SideWork):
    """Work in the steps' own queue. It is asked about once the step before it has run."""

    def __init__(self, platform: Platform, any_tensor: Tensor) -> None:
        self._marker = platform.download(any_tensor)

    def is_done(self) -> bool:
        self._marker.wait()
        return True

    def join(self) -> None:
        """It is in the one queue already."""


class Parcels:
    """A parcel is a prompt's pages from the first pool, then those from the second, and so on.

    It has the heads of all ranks in their order, so the two servers need not split them alike. Only
    the leader has a buffer. Every rank builds this at the same time.
    """

    def __init__(self, platform: Platform, kv: Sequence[LayerKV], ranks: _Ranks | None) -> None:
        self._platform = platform
        self._ranks = ranks
        self._pools: list[_Pool] = []
        for layer in kv:
            if layer.values.data_ptr() == layer.keys.data_ptr():  # Latent, and whole on each rank.
                self._pools.append(_Pool(_as_words(layer.keys), [layer.keys.shape[2]]))
            else:
                heads = self._everyones(layer.keys.shape[2])
                self._pools += [_Pool(_as_words(t), heads) for t in (layer.keys, layer.values)]
        word = min((pool.words.dtype for pool in self._pools), key=lambda dtype: dtype.itemsize)
        self._pools = [_Pool(pool.words.view(word), pool.heads) for pool in self._pools]
        self._word = word
        self.page_bytes = sum(pool.page_bytes for pool in self._pools)
        self.buffer: NDArray[Any] | None = None
        self.tell_ranks: Callable[[list[int], bool], None] = lambda pages, inbound: None
        """Has the others call `follow`."""
        self.on_load: Callable[[list[int]], None] = lambda pages: None
        """Is told of the pages that are filled."""

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """Each pool's heads, and the bytes of one."""
        return [(sum(p.heads), p.words.shape[3] * p.words.itemsize) for p in self._pools]

    def save(self, pages: Sequence[int], offset: int) -> SideWork:
        parts = self._parts(offset, len(pages))
        return self._launch(list(pages), parts, inbound=False)

    def load(self, pages: Sequence[int], offset: int, skipped: int) -> SideWork:
        parts = [part[skipped:] for part in self._parts(offset, len(pages))]
        self.on_load(list(pages[skipped:]))
        work = self._launch(list(pages[skipped:]), parts, inbound=True)
        work.join()
        return work

    def follow(self, pages: list[int], inbound: bool) -> None:
        self._copy(pages, None, inbound)

    def _launch(self, pages: list[int], parts: list[Tensor], inbound: bool) -> SideWork:
        if not self._ranks:
            return self._platform.launch_beside(partial(self._copy, pages, parts, inbound))
        # Collectives must keep one order with those of the steps.
        self.tell_ranks(pages, inbound)
        self._copy(pages, parts, inbound)
        return _InOrder(self._platform, self._pools[0].words[0, 0, 0, :1])

    def _parts(self, offset: int, count: int) -> list[Tensor]:
        assert self.buffer is not None
        flat = torch.from_numpy(self.buffer[offset : offset + count * self.page_bytes])
        if not count:
            return [flat] * len(self._pools)
        parts = flat.split_with_sizes([count * pool.page_bytes for pool in self._pools])
        pairs = zip(parts, self._pools, strict=True)
        return [part.view(self._word).view(count, *pool.page_shape) for part, pool in pairs]

    def _copy(self, pages: list[int], parts: list[Tensor] | None, inbound: bool) -> None:
        if not pages:
            return
        index = self._platform.upload(np.array(pages, np.int64))
        copy = self._scatter if inbound else self._gather
        for number, pool in enumerate(self._pools):
            for piece in _pieces(len(pages), pool.page_bytes):
                copy(pool, index[piece], parts[number][piece] if parts else None)

    def _gather(self, pool: _Pool, index: Tensor, host: Tensor | None) -> None:
        own = pool.words.index_select(0, index)
        if self._ranks and len(pool.heads) > 1:
            padded = torch.nn.functional.pad(own, (0, 0, 0, max(pool.heads) - own.shape[2]))
            shares = zip(self._ranks.all_gather(padded), pool.heads, strict=True)
            own = torch.cat([share[:, :, :heads] for share, heads in shares], dim=2)
        if host is not None:
            host.copy_(own, non_blocking=True)

    def _scatter(self, pool: _Pool, index: Tensor, host: Tensor | None) -> None:
        whole = pool.words.new_empty(len(index), *pool.page_shape)
        if host is not None:
            whole.copy_(host, non_blocking=True)
        if self._ranks:
            self._ranks.broadcast(whole)
            if len(pool.heads) > 1:
                first = [0, *accumulate(pool.heads)][self._ranks.rank]
                whole = whole.narrow(2, first, pool.words.shape[2])
        pool.words.index_copy_(0, index, whole)

    def _everyones(self, value: int) -> list[int]:
        if not self._ranks:
            return [value]
        values = torch.cat([*self._ranks.all_gather(self._platform.upload(np.array([value])))])
        return [int(each) for each in self._platform.download(values).wait()]


def _as_words(pool: Tensor) -> Tensor:
    head_bytes = pool.shape[3] * pool.itemsize
    return pool.view(next(word for word in _WORDS if head_bytes % word.itemsize == 0))


def _pieces(count: int, page_bytes: int) -> Iterator[slice]:
    step = max(1, _PIECE_BYTES // page_bytes)
    return (slice(start, start + step) for start in range(0, count, step))
