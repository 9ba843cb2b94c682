"""Gives a model's layers their deltas, and leaves steps without an adapter to its fused code."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from graftwork.api import LoraContext
from graftwork.layers import Block
from graftwork_lora_torch.store import AdapterStore
from graftwork_lora_torch.targets import Target


class LayerBackend(AdapterStore):
    """A subclass supplies the arithmetic."""

    def __init__(self, context: LoraContext) -> None:
        super().__init__(context)
        self._selected: NDArray[np.int32] = np.empty(0, np.int32)
        self._is_on = False
        for layer, targets in self.targets.by_layer.items():
            layer.delta = partial(self._delta, targets)
        for block in context.model.context.adaptable:
            if isinstance(block, Block) and block.run != block.run_by_ops and _has_delta(block):
                block.run = partial(self._run, self.adapted(block), block.run)

    def select(self, slots: NDArray[np.int32]) -> bool:
        self._is_on = bool(slots.max() >= 0)
        if self._is_on and not np.array_equal(slots, self._selected):
            self._selected = slots
            self.group(slots)
        return self._is_on

    def adapted(self, block: Block) -> Callable[..., Tensor]:
        """What runs in the place of a block's fused code."""
        return block.run_by_ops

    @abstractmethod
    def group(self, slots: NDArray[np.int32]) -> None:
        """Get ready for rows that have these slots."""

    @abstractmethod
    def add(self, targets: Sequence[Target], x: Tensor, out: Tensor) -> None:
        """Add the deltas of one layer's targets to `out`. For an embedding, `x` holds ids."""

    def _delta(self, targets: Sequence[Target], x: Tensor, out: Tensor) -> None:
        if self._is_on:
            self.add(targets, x, out)

    def _run(
        self, adapted: Callable[..., Tensor], fused: Callable[..., Tensor], *arguments: Any
    ) -> Tensor:
        return (adapted if self._is_on else fused)(*arguments)


def _has_delta(block: Block) -> bool:
    parts = (p for v in vars(block).values() for p in (v if isinstance(v, list | tuple) else [v]))
    return any(getattr(part, "delta", None) for part in parts)
