"""Safetensors files on this machine, read by range or mapped."""

from __future__ import annotations

import os
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING

from graftwork.api import ConfigurationError
from graftwork_loaders_standard.files import changed, damaged, unreadable
from graftwork_loaders_standard.ranges import Shard, list_extents

if TYPE_CHECKING:
    import torch


class LocalShard(Shard):
    def __init__(self, path: Path) -> None:
        self.name, self._path = str(path), path
        self._version = self._stat()
        self.size = self._version[0]

    def read(self, start: int, end: int) -> bytes:
        try:
            with self._path.open("rb") as file:
                file.seek(start)
                data = file.read(end - start)
        except OSError as error:
            raise unreadable(self._path, error) from error
        if len(data) != end - start:
            raise changed(self.name)
        return data

    def check_unchanged(self) -> None:
        if self._stat() != self._version:
            raise changed(self.name)

    def _stat(self) -> tuple[int, int]:
        try:
            status = os.stat(self._path)
        except OSError as error:
            raise ConfigurationError(f"{self.name} can't be opened: {error.strerror}.") from error
        return status.st_size, status.st_mtime_ns


def map_tensors(path: Path) -> Iterator[tuple[str, torch.Tensor]]:
    """In the file's order. Values are read when they are used, and writes don't reach the file.

    The library's `safe_open` does the same, but leaks two integers for every tensor.
    """
    import torch

    shard = LocalShard(path)
    extents = sorted(list_extents(shard), key=attrgetter("start", "end"))
    ends = [8 + int.from_bytes(shard.read(0, 8), "little"), *(each.end for each in extents)]
    if ends != [*(each.start for each in extents), shard.size]:
        raise damaged(shard.name, b"", "its tensors overlap or leave gaps")
    try:
        whole = torch.UntypedStorage.from_file(str(path), shared=False, nbytes=shard.size)
    except RuntimeError as error:
        raise ConfigurationError(f"{path} can't be mapped: {error}.") from error
    for extent in extents:
        # A storage for each, as an offset into a shared one must be a multiple of the item's size.
        own = whole[extent.start : extent.end]
        flat = torch.empty(0, dtype=getattr(torch, extent.tensor.dtype), device="cpu").set_(own)
        yield extent.name, flat.view(extent.tensor.shape)
