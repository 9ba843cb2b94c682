"""A step's token ids, positions and KV slots, sent to the device in one copy."""

import numpy as np
import torch
from torch import Tensor

from graftwork.api import PageTable, Platform
from graftwork.scheduler.plan import StepPlan

_SECTIONS = 4


def _aligned(count: int) -> int:
    """Kernels are compiled for, and run best on, 16-byte boundaries."""
    return (count + 3) // 4 * 4


class StepInputs:
    """One fixed buffer: each row's last sampled token, then the sections of the current step.

    A token id is read through an index into that buffer, so a token that the host has not seen yet
    and one from a prompt arrive the same way.
    """

    def __init__(
        self, platform: Platform, pages: PageTable, page_size: int, max_tokens: int
    ) -> None:
        self._platform = platform
        self._pages = pages.host
        self._page_size = page_size
        self._base = _aligned(len(pages.host))
        self._buffer = torch.zeros(
            self._base + _SECTIONS * _aligned(max_tokens), dtype=torch.int32, device=platform.device
        )
        self.last_tokens = self._buffer[: self._base]

    def write(self, plan: StepPlan, size: int) -> None:
        """Stage `plan`, padded to `size` tokens. Padding is token 0 at position 0 in slot 0."""
        staged = np.zeros((_SECTIONS, _aligned(size)), np.int32)
        sources, positions, slots, token_ids = staged
        end = len(plan.rows)
        rows = np.empty(size, np.intp)
        rows[:end] = plan.rows
        sources[:end] = rows[:end]
        positions[:end] = plan.positions
        first_id = self._base + (_SECTIONS - 1) * len(sources)
        sources[end:] = np.arange(first_id + end, first_id + len(sources))
        for chunk in plan.chunks:
            start, end = end, end + chunk.num_tokens
            rows[start:end] = chunk.row
            positions[start:end] = np.arange(chunk.start, chunk.start + chunk.num_tokens)
            token_ids[start:end] = np.frombuffer(chunk.token_ids, np.int32)
        page_indices, offsets = np.divmod(positions[:end], self._page_size)
        slots[:end] = self._pages[rows[:end], page_indices] * self._page_size + offsets
        self._platform.upload(staged.ravel(), self._buffer[self._base : self._base + staged.size])

    def read(self, size: int) -> tuple[Tensor, Tensor, Tensor]:
        """The token ids, positions and slots of a step that was written with this `size`."""
        sections = self._buffer[self._base :][: _SECTIONS * _aligned(size)].view(_SECTIONS, -1)
        sources, positions, slots, _ = sections[:, :size]
        return self._buffer.index_select(0, sources), positions, slots
