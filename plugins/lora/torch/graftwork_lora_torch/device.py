"""The slots on the device, and what else of an adapter goes there."""

from collections.abc import Iterator

import numpy as np
import torch

from graftwork.api import Platform, RequestError
from graftwork_lora_torch.reading import BaseCopy, Contents, padded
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


def compare_with_base(platform: Platform, copy: BaseCopy) -> Iterator[None]:
    """Yields after each piece, and raises unless the copy is the model's weight, up to rounding."""
    weight = copy.weight
    all_close = torch.ones(1, dtype=torch.bool, device=platform.device)
    for start in range(0, len(copy.stored), PIECE_BYTES):
        if not weight.untyped_storage().nbytes():
            raise RequestError(
                f"{copy.name} must be compared with the model's weights, which are released. "
                "Call resume_memory_occupation first."
            )
        theirs = platform.upload(copy.stored[start : start + PIECE_BYTES]).view(weight.dtype)
        ours = weight.view(-1)[start // weight.itemsize :][: len(theirs)]
        all_close &= ((theirs - ours).abs() <= ours.abs() / 64 + 1e-6).all()
        yield
    verdict = platform.download(all_close)
    yield  # A step goes by, so that the wait is for nothing.
    if not verdict.wait()[0]:
        raise RequestError(
            f"The adapter's {copy.name} differs from the model's, and can't be applied. Check that "
            "it was made for this model. If that weight was trained, merge the adapter."
        )
