"""The slots on the device."""

import numpy as np
import torch

from graftwork.api import Platform
from graftwork_lora_torch.reading import Contents, padded
from graftwork_lora_torch.targets import Targets

PIECE_BYTES = 8 * 2**20
"""Sent between two steps: about a millisecond of the host's time."""


class Slots:
    """An adapter lies in its slot as it does on the host, so it costs only its own rank."""

    def __init__(
        self, platform: Platform, targets: Targets, count: int, max_rank: int, dtype: torch.dtype
    ) -> None:
        self._platform = platform
        self.count = count
        self.max_rank = max_rank
        self._capacity = sum(
            padded(max_rank * target.inputs) + padded(max_rank * target.outputs)
            for target in targets.all
            if target.allowed
        ) or padded(1)
        self.weights = torch.zeros(count * self._capacity, dtype=dtype, device=platform.device)
        self.host_table = np.zeros((count, len(targets.all), 3), np.int64)
        self.table = self.weights.new_zeros(self.host_table.shape, dtype=torch.int64)
        """Each slot's `Contents.table`, with places counted from the start of `weights`."""

    def write(self, slot: int, contents: Contents, start: int, end: int) -> None:
        """Send these bytes. The slot can be used once the last have been sent."""
        place = self.weights[slot * self._capacity :].view(torch.uint8)
        self._platform.upload(contents.data[start:end], place[start:end])
        if end == len(contents.data):
            self.host_table[slot] = contents.table
            self.host_table[slot, :, :2] += slot * self._capacity
            self._platform.upload(self.host_table[slot], self.table[slot])
