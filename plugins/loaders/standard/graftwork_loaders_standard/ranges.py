"""Reads tensors from safetensors files by byte range, holding only a few ranges at a time."""

from __future__ import annotations

import math
import mmap
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import msgspec

from graftwork.api import StoredTensor
from graftwork_loaders_standard.files import LFS_POINTER, DamagedFileError, damaged

if TYPE_CHECKING:
    import torch

PIECE_BYTES = 4 * 2**20
PIECES_AT_ONCE = 8

_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_DTYPES = {
    "BOOL": ("bool", 1),
    "F4": ("float4_e2m1fn_x2", 1),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
    "BF16": ("bfloat16", 2),
    "C64": ("complex64", 8),
    **{f"F{bits}": (f"float{bits}", bits // 8) for bits in (16, 32, 64)},
    **{f"I{bits}": (f"int{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", bits // 8) for bits in (8, 16, 32, 64)},
}
_Size = Annotated[int, msgspec.Meta(ge=0)]


class Shard(ABC):
    """One file, which several threads may read at once."""

    name: str
    """For messages."""
    size: int

    @abstractmethod
    def read(self, start: int, end: int) -> bytes:
        """Exactly those bytes, or a `ConfigurationError`."""

    @abstractmethod
    def check_unchanged(self) -> None:
        """Raise `ConfigurationError` if the file was replaced since it was opened."""


@dataclass(frozen=True)
class Extent:
    """Where a tensor is stored."""

    name: str
    tensor: StoredTensor
    shard: Shard
    start: int
    end: int

    @property
    def pieces(self) -> range:
        return range(self.start, self.end, PIECE_BYTES)


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[_Size, ...]
    data_offsets: tuple[_Size, _Size]


def list_extents(shard: Shard) -> list[Extent]:
    """Reads the header alone, and checks that the file holds all that it lists."""
    opening = shard.read(0, min(len(LFS_POINTER), shard.size))
    length = int.from_bytes(opening[:8], "little")
    if length > min(shard.size - 8, _MAX_HEADER_BYTES) or length < 2:
        raise damaged(shard.name, opening, "it has no whole safetensors header")
    try:
        header = msgspec.json.decode(shard.read(8, 8 + length), type=dict)
        header.pop("__metadata__", None)
        entries = msgspec.convert(header, dict[str, _Entry])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise damaged(shard.name, opening, error) from None
    extents = []
    for name, entry in entries.items():
        if entry.dtype not in _DTYPES:
            raise DamagedFileError(
                f"{name} in {shard.name} has the type {entry.dtype}, which can't be read. "
                "Download the file again, or use a checkpoint of another type."
            )
        dtype, itemsize = _DTYPES[entry.dtype]
        shape = entry.shape
        if entry.dtype == "F4":  # The format counts values, and torch pairs of them.
            if not shape or shape[-1] % 2:
                raise damaged(shard.name, opening, f"the rows of {name} end in half a byte")
            shape = (*shape[:-1], shape[-1] // 2)
        start, end = (8 + length + offset for offset in entry.data_offsets)
        if end > shard.size or end - start != math.prod(shape) * itemsize:
            raise damaged(shard.name, opening, f"it doesn't hold all of {name}")
        extents.append(Extent(name, StoredTensor(shape, dtype), shard, start, end))
    return extents


def read_extents(extents: Sequence[Extent]) -> Iterator[tuple[str, torch.Tensor]]:
    import torch

    with closing(_read_ahead(extents)) as pieces:
        for extent in extents:
            data = _buffer(extent.end - extent.start)
            for start in extent.pieces:
                at = start - extent.start
                data[at : at + PIECE_BYTES] = next(pieces)
            dtype = getattr(torch, extent.tensor.dtype)
            flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
            yield extent.name, flat.view(extent.tensor.shape)
    for shard in dict.fromkeys(extent.shard for extent in extents):
        shard.check_unchanged()


def _buffer(size: int) -> mmap.mmap | bytearray:
    """A mapping goes back to the system when it is dropped, which the heap's memory may not."""
    return mmap.mmap(-1, size, access=mmap.ACCESS_COPY) if size > 2**16 else bytearray(size)


def _read_ahead(extents: Sequence[Extent]) -> Generator[bytes]:
    pending: deque[Future[bytes]] = deque()
    with ThreadPoolExecutor(PIECES_AT_ONCE, "graftwork-read") as pool:
        for extent in extents:
            for start in extent.pieces:
                if len(pending) == PIECES_AT_ONCE:
                    yield pending.popleft().result()
                end = min(start + PIECE_BYTES, extent.end)
                pending.append(pool.submit(extent.shard.read, start, end))
        while pending:
            yield pending.popleft().result()
