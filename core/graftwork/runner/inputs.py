"""A step's token ids, positions and KV slots, sent to the device in one copy."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from graftwork.api import PageTable, Platform
from graftwork.scheduler.plan import StepPlan


def _aligned(count: int) -> int:
    """Kernels are compiled for, and run best on, 16-byte boundaries."""
    return (count + 3) // 4 * 4


class StepInputs:
    """One fixed buffer: each row's last sampled token, any drafts, then the sections of the step.

    A token id is read through an index into that buffer, so a token that the host has not seen yet
    and one from a prompt arrive the same way.
    """

    def __init__(
        self, platform: Platform, tables: Sequence[PageTable], page_size: int, max_tokens: int
    ) -> None:
        self._platform = platform
        self._tables = [table.host for table in tables]
        self._sections = 3 + len(tables)
        self._page_size = page_size
        self._first_draft = _aligned(len(tables[0].host))
        self._base = 2 * self._first_draft
        self._buffer = torch.zeros(
            self._base + self._sections * _aligned(max_tokens),
            dtype=torch.int32,
            device=platform.device,
        )
        self.last_tokens = self._buffer[: self._first_draft]
        self.drafts = self._buffer[self._first_draft : self._base]
        self.unseen_tokens = self._buffer[: self._base]
        """Both of those: the ids that a plan doesn't hold."""
        self.token_rows = np.empty(0, np.intp)
        """The row of each token that was last written, less the padding."""

    def write(self, plan: StepPlan, size: int) -> None:
        """Stage `plan`, padded to `size` tokens. Padding is token 0 at position 0 in slot 0."""
        staged = np.zeros((self._sections, _aligned(size)), np.int32)
        sources, positions, token_ids = staged[0], staged[1], staged[2]
        end = len(plan.rows)
        rows = np.empty(size, np.intp)
        rows[:end] = plan.rows
        positions[:end] = plan.positions
        first_id = self._base + 2 * len(sources)
        sources[:] = np.arange(first_id, first_id + len(sources))
        if plan.token_ids:
            token_ids[:end] = plan.token_ids
            if -1 in plan.token_ids:
                unseen = token_ids[:end] < 0
                sources[:end][unseen] = np.array(self._unseen_places(plan))[unseen]
        else:
            sources[:end] = rows[:end]
        for chunk in plan.chunks:
            start, end = end, end + chunk.num_tokens
            rows[start:end] = chunk.row
            positions[start:end] = np.arange(chunk.start, chunk.start + chunk.num_tokens)
            token_ids[start:end] = np.frombuffer(chunk.token_ids, np.int32)
        self.token_rows = rows[:end]
        page_indices, offsets = np.divmod(positions[:end], self._page_size)
        for section, table in enumerate(self._tables, 3):
            staged[section, :end] = table[rows[:end], page_indices] * self._page_size + offsets
        self._platform.upload(staged.ravel(), self._buffer[self._base : self._base + staged.size])

    def read(self, size: int) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The token ids, positions and each group's slots of a step written with this `size`."""
        staged = self._buffer[self._base :][: self._sections * _aligned(size)]
        sources, positions, _, *slots = staged.view(self._sections, -1)[:, :size]
        return self._buffer.index_select(0, sources), positions, slots

    def _unseen_places(self, plan: StepPlan) -> list[int]:
        """Where the device has the token of each of the plan's rows."""
        drafts = range(self._first_draft, self._first_draft + plan.num_drafts)
        return [*plan.rows[: len(plan.rows) - plan.num_drafts], *drafts]
