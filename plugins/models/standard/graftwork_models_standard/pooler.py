"""Pooling as sentence-transformers and transformers' classifiers do it."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from graftwork.api import (
    ConfigurationError,
    Dense,
    Pooler,
    PoolerContext,
    PoolingMode,
    PromptChunks,
)
from graftwork.layers import Linear

_Step = Callable[[Tensor], Tensor]

_ACTIVATIONS: dict[str, _Step] = {
    "identity": lambda x: x,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "relu": functional.relu,
    "gelu": functional.gelu,
}


class StandardPooler(Pooler):
    def __init__(self, context: PoolerContext) -> None:
        super().__init__(context)
        model, config = context.model, context.config
        whole: PoolingMode = "cls" if config.labels else "mean"
        self._modes = config.modes or (whole if context.bidirectional else "lasttoken",)
        self.reads_last_token_only = self._modes == ("lasttoken",)
        self.normalizes = config.steps[-1:] == ("normalize",)
        self.size = self.state_size = len(self._modes) * model.hidden_size
        self._steps: list[_Step] = []
        if config.labels:
            self.size = len(config.labels)
            classifier = model.classifier(self.size)
            self._steps.append(lambda x: classifier(x.to(model.context.dtype)).float())
        for step in config.steps:
            if isinstance(step, Dense):
                self._steps.append(self._dense(step, self.size))
                self.size = step.outputs
            else:
                self._steps.append(partial(functional.normalize, dim=-1))

    def fold(self, chunks: PromptChunks) -> Tensor:
        parts = zip(self._modes, chunks.earlier.chunk(len(self._modes), 1), strict=True)
        return torch.cat([_fold(mode, chunks, earlier) for mode, earlier in parts], dim=1)

    def finish(self, states: Tensor, lengths: Tensor) -> Tensor:
        parts = zip(self._modes, states.chunk(len(self._modes), 1), strict=True)
        pooled = torch.cat([_scale(mode, folded, lengths) for mode, folded in parts], dim=1)
        for step in self._steps:
            pooled = step(pooled)
        return pooled

    def _dense(self, dense: Dense, inputs: int) -> _Step:
        if dense.inputs != inputs:
            raise ConfigurationError(
                f"{dense.name} takes {dense.inputs} values, but what precedes it gives {inputs}. "
                "Check that the checkpoint's modules all come from the same model."
            )
        model = self.context.model.context
        linear = Linear(model, inputs, {dense.name: dense.outputs}, bias=dense.bias, plain=True)
        activation = _ACTIVATIONS[dense.activation]
        return lambda x: activation(linear(x.to(model.dtype)).float())


def _fold(mode: PoolingMode, chunks: PromptChunks, earlier: Tensor) -> Tensor:
    hidden, offsets = chunks.hidden, chunks.offsets
    if mode == "lasttoken":
        return hidden.index_select(0, offsets[1:] - 1).float()
    if mode == "cls":
        return torch.where(chunks.is_first, hidden.index_select(0, offsets[:-1]).float(), earlier)
    values = hidden.float()
    if mode == "weightedmean":
        values = values * (chunks.positions[:, None] + 1)
    # `unsafe` skips a check of the offsets that would wait for the device.
    own = torch.segment_reduce(
        values, "max" if mode == "max" else "sum", offsets=offsets, unsafe=True
    )
    joined = torch.maximum(own, earlier) if mode == "max" else own + earlier
    return torch.where(chunks.is_first, own, joined)


def _scale(mode: PoolingMode, folded: Tensor, length: Tensor) -> Tensor:
    match mode:
        case "mean":
            return folded / length
        case "mean_sqrt_len_tokens":
            return folded / length.sqrt()
        case "weightedmean":
            return folded / (length * (length + 1) / 2)
    return folded
