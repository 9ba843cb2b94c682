"""Puts the vectors that a request brings in the place of its prompt's rows of the embedding."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from graftwork.api import Model, Platform
from graftwork.layers import Embedding
from graftwork.scheduler.plan import StepPlan

Forward = Callable[[], Tensor]


class InputEmbeds:
    """A step that reads any runs unrecorded, so that no other step pays for them."""

    def __init__(self, platform: Platform, model: Model) -> None:
        self._platform = platform
        context = model.context
        found = [layer for layer in context.adaptable if isinstance(layer, Embedding)]
        self._layer = found[0] if len(found) == 1 and context.stage.is_first else None
        [negated] = context.least([-self._layer.weight.shape[1] if self._layer else 0])
        self.width = -negated
        """That of a vector, or 0 if the model can take none."""
        self._unread: dict[int, NDArray[np.float32]] = {}
        """By row."""

    def wrap(self, plan: StepPlan, forward: Forward) -> Forward | None:
        """None unless the step reads some."""
        for admission in plan.admissions:
            self._unread.pop(admission.row, None)
            if self._layer and (frame := admission.input_embeds):
                flat = np.frombuffer(frame.data, np.float32)
                self._unread[admission.row] = flat.reshape(-1, self.width)
        if not self._unread:
            return None
        offset, parts = len(plan.rows), []
        for chunk in plan.chunks:
            if (vectors := self._unread.get(chunk.row)) is not None:
                end = chunk.start + chunk.num_tokens
                if chunk.start < len(vectors):
                    parts.append((offset, self._platform.upload(vectors[chunk.start : end])))
                if end >= len(vectors):
                    del self._unread[chunk.row]
            offset += chunk.num_tokens
        return partial(self._run, forward, parts) if parts else None

    def _run(self, forward: Forward, parts: list[tuple[int, Tensor]]) -> Tensor:
        assert self._layer
        adapt = self._layer.delta

        def replace(token_ids: Tensor, result: Tensor) -> None:
            if adapt:
                adapt(token_ids, result)
            for offset, vectors in parts:
                result[offset : offset + len(vectors)] = vectors

        self._layer.delta = replace
        try:
            return forward()
        finally:
            self._layer.delta = adapt
