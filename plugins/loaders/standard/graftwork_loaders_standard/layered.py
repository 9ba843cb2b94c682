"""The `layered` loader: safetensors in the order of their names, with no file mapped."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from operator import attrgetter
from typing import TYPE_CHECKING

from graftwork.api import StoredTensor
from graftwork_loaders_standard.fingerprints import fingerprint
from graftwork_loaders_standard.loaders import SafetensorsLoader
from graftwork_loaders_standard.local import LocalShard
from graftwork_loaders_standard.ranges import (
    PIECES_AT_ONCE,
    Extent,
    Shard,
    list_extents,
    read_extents,
)

if TYPE_CHECKING:
    import torch


class LayeredLoader(SafetensorsLoader):
    """That order brings each module's tensors together, however the shards divide them."""

    def open_shard(self, name: str) -> Shard:
        return LocalShard(self.files.fetch(name))

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        return read_extents(self._extents)

    def _fingerprint(self, name: str) -> str:
        shard = self.open_shard(name)
        return fingerprint(shard.size, shard.read)

    def _stored_tensors(self) -> Mapping[str, StoredTensor]:
        return {extent.name: extent.tensor for extent in self._extents}

    @cached_property
    def _extents(self) -> list[Extent]:
        with ThreadPoolExecutor(PIECES_AT_ONCE) as pool:
            listed = pool.map(lambda name: list_extents(self.open_shard(name)), self.shard_names())
            return sorted((extent for each in listed for extent in each), key=attrgetter("name"))
