"""The inputs of the layers that a draft head reads, on their way through a pipeline."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graftwork.api import Model
from graftwork.runner.part import Part


class Taps:
    """Each stage gets the buffer from the one before, and fills in its own layers."""

    def __init__(self, model: Model, layers: Sequence[int], max_tokens: int) -> None:
        self._layers = list(layers)
        shape, context = (max_tokens, len(layers), model.hidden_size), model.context
        self.buffer = torch.zeros(shape, dtype=context.dtype, device=context.device)

    @classmethod
    def if_needed(
        cls, part: Part, model: Model, layers: Sequence[int], max_tokens: int
    ) -> "Taps | None":
        """Only the leader has the head, and so knows the `layers`."""
        if part.stage.count == 1:
            return None
        named = part.gather(" ".join(map(str, set(layers))))[0].split()
        return cls(model, list(map(int, named)), max_tokens) if named else None

    def keep(self, layer: int, hidden: Tensor) -> None:
        if layer in self._layers:
            self.buffer[: len(hidden), self._layers.index(layer)] = hidden

    def read(self, size: int) -> dict[int, Tensor]:
        return dict(zip(self._layers, self.buffer[:size].unbind(1), strict=True))
