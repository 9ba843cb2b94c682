"""Groups a step's tokens into tiles, each of one adapter."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graftwork.api import Platform

UNUSED = -2
"""The slot of a tile that has no tokens. Those without an adapter have -1."""

_HIGHEST = 64


class Tiles(NamedTuple):
    tokens: Tensor
    """int32 `[tiles, height]`, filled up with -1."""
    slots: Tensor


class Tiler:
    """Its result's shape depends only on the number of tokens, so that steps can be recorded."""

    def __init__(self, platform: Platform, num_slots: int, max_tokens: int) -> None:
        self._platform = platform
        self._num_groups = num_slots + 1
        places = max_tokens + self._num_groups * _HIGHEST
        self._buffer = torch.zeros(2 * places, dtype=torch.int32, device=platform.device)

    def write(self, slots: NDArray[np.int32]) -> None:
        count, height = self._shape(len(slots))
        sizes = np.bincount(slots + 1, minlength=self._num_groups)
        tiles_each = -(-sizes // height)
        gaps = tiles_each * height - sizes
        staged = np.full(count * height + count, UNUSED, np.int32)
        tokens, tile_slots = staged[: count * height], staged[count * height :]
        tokens[:] = -1
        places = np.arange(len(slots)) + np.repeat(gaps.cumsum() - gaps, sizes)
        tokens[places] = slots.argsort(kind="stable")
        tile_slots[: tiles_each.sum()] = np.repeat(np.arange(-1, self._num_groups - 1), tiles_each)
        self._platform.upload(staged, self._buffer[: len(staged)])

    def read(self, num_tokens: int) -> Tiles:
        count, height = self._shape(num_tokens)
        end = count * height
        return Tiles(self._buffer[:end].view(count, height), self._buffer[end : end + count])

    def _shape(self, num_tokens: int) -> tuple[int, int]:
        """The most tiles that any mix of adapters can need, and their height."""
        height = 16 if num_tokens <= 128 else 32 if num_tokens <= 1024 else _HIGHEST
        groups = min(self._num_groups, num_tokens)
        return (num_tokens + groups * (height - 1)) // height, height
