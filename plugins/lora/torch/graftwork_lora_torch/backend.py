"""Applies adapters with PyTorch's own ops."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graftwork.api import LoraContext
from graftwork.layers import Embedding
from graftwork_lora_torch.layered import LayerBackend
from graftwork_lora_torch.targets import Target


class TorchLora(LayerBackend):
    def __init__(self, context: LoraContext) -> None:
        super().__init__(context)
        device, slots = context.platform.device, self.slots
        self._groups: list[tuple[int, Tensor]] = []
        self._token_slots = torch.zeros(context.max_tokens, dtype=torch.int32, device=device)
        self._ranks = torch.arange(slots.max_rank, device=device)
        self._slot_numbers = torch.arange(slots.count, device=device)

    def group(self, slots: NDArray[np.int32]) -> None:
        upload = self.context.platform.upload
        if self.context.platform.allows_host_work():
            used = np.unique(slots[slots >= 0]).tolist()
            self._groups = [(slot, upload(np.flatnonzero(slots == slot))) for slot in used]
        else:
            upload(slots, self._token_slots[: len(slots)])

    def add(self, targets: Sequence[Target], x: Tensor, out: Tensor) -> None:
        by_group = self.context.platform.allows_host_work()
        add = self._add_by_group if by_group else self._add_for_every_slot
        for target in targets:
            if target.allowed:
                add(target, x, out[:, target.start : target.start + target.outputs])

    def _add_by_group(self, target: Target, x: Tensor, out: Tensor) -> None:
        weights = self.slots.weights
        for slot, tokens in self._groups:
            a_start, b_start, rank = self.slots.host_table[slot, target.index].tolist()
            if rank:
                a = weights[a_start : a_start + rank * target.inputs].view(rank, -1)
                b = weights[b_start : b_start + rank * target.outputs].view(rank, -1)
                out.index_add_(0, tokens, (_shrink(target, x[tokens], a) @ b).to(out.dtype))

    def _add_for_every_slot(self, target: Target, x: Tensor, out: Tensor) -> None:
        """A recording can't follow the groups, so each token meets all slots and keeps its own."""
        a_starts, b_starts, ranks = self.slots.table[:, target.index, :, None].unbind(1)
        real = self._ranks < ranks

        def rows(starts: Tensor, width: int) -> Tensor:
            places = (starts + self._ranks * width) * real
            return self.slots.weights.unfold(0, width, 1)[places.flatten()]

        own = self._token_slots[: len(x), None] == self._slot_numbers
        shrunk = _shrink(target, x, rows(a_starts, target.inputs))
        shrunk = shrunk.where((own[:, :, None] & real).flatten(1), 0)
        out += shrunk @ rows(b_starts, target.outputs)


def _shrink(target: Target, x: Tensor, a: Tensor) -> Tensor:
    return a.index_select(1, x).T if isinstance(target.layer, Embedding) else x @ a.T
