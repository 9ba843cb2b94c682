"""Reduces each prompt's final hidden states to one vector, on the device."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from graftwork.api import (
    Batch,
    ConfigurationError,
    Dense,
    Download,
    Model,
    Platform,
    PoolingConfig,
    PoolingMode,
)
from graftwork.layers import Linear
from graftwork.runner.whole_prompts import PackedPrompts
from graftwork.scheduler.plan import StepPlan
from graftwork.transport.messages import PoolingInfo, PoolingSpec

_Step = Callable[[Tensor], Tensor]

_ACTIVATIONS: dict[str, _Step] = {
    "identity": lambda x: x,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "relu": functional.relu,
    "gelu": functional.gelu,
}


class PoolingModel(Model):
    """A model, with the layers that follow pooling in the place of its logits."""

    def __init__(self, body: Model, config: PoolingConfig, *, bidirectional: bool) -> None:
        super().__init__(body.context)
        self._body = body
        self.recordable = body.recordable and not bidirectional
        self.hidden_size = body.hidden_size
        if not config.modes:
            whole: PoolingMode = "cls" if config.labels else "mean"
            config = replace(config, modes=(whole if bidirectional else "lasttoken",))
        self._steps: list[_Step] = []
        size = len(config.modes) * body.hidden_size
        if config.labels:
            size = len(config.labels)
            classifier = body.classifier(size)
            self._steps.append(lambda x: classifier(x.to(self.context.dtype)).float())
        earlier = set(self.context.weights)
        for step in config.steps:
            if isinstance(step, Dense):
                self._steps.append(self._dense(step, size))
                size = step.outputs
            else:
                self._steps.append(partial(functional.normalize, dim=-1))
        self._own_weights = self.context.weights.keys() - earlier
        self.info = PoolingInfo(config=config, size=size, bidirectional=bidirectional)

    def weight_name(self, stored_name: str) -> str | None:
        is_own = stored_name in self._own_weights
        return stored_name if is_own else self._body.weight_name(stored_name)

    def forward(self, batch: Batch) -> Tensor:
        return self._body.forward(batch)

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        raise NotImplementedError("A model that pools has no logits.")

    def finish(self, pooled: Tensor) -> Tensor:
        """From float32 rows of pooled states to float32 results."""
        for step in self._steps:
            pooled = step(pooled)
        return pooled

    def _dense(self, dense: Dense, inputs: int) -> _Step:
        if dense.inputs != inputs:
            raise ConfigurationError(
                f"{dense.name} takes {dense.inputs} values, but what precedes it gives {inputs}. "
                "Check that the checkpoint's modules all come from the same model."
            )
        linear = Linear(
            self.context, inputs, {dense.name: dense.outputs}, bias=dense.bias, plain=True
        )
        activation = _ACTIVATIONS[dense.activation]
        return lambda x: activation(linear(x.to(self.context.dtype)).float())


@dataclass
class PooledDownload:
    chunks: list[int]
    """The indices of those that end their prompts."""
    vectors: Download

    def wait(self) -> dict[int, bytes]:
        return {i: v.tobytes() for i, v in zip(self.chunks, self.vectors.wait(), strict=True)}


class Pooler:
    """Each row keeps the running result of its prompt's chunks so far.

    A chunk at position 0 starts that afresh. Only `lasttoken` may skip a cached prefix.
    """

    def __init__(self, platform: Platform, model: PoolingModel, num_rows: int) -> None:
        self._platform = platform
        self._model = model
        self._modes = model.info.config.modes
        self._specs: dict[int, PoolingSpec] = {}
        shape = (len(self._modes), num_rows, model.hidden_size)
        self._running = torch.zeros(shape, dtype=torch.float32, device=platform.device)

    def prepare(self, plan: StepPlan) -> PackedPrompts | None:
        """Take in the plan's new requests, and give what a bidirectional model needs for it."""
        self._specs.update((a.row, a.pooling) for a in plan.admissions if a.pooling)
        if not self._model.info.bidirectional:
            return None
        lengths = [chunk.num_tokens for chunk in plan.chunks]
        types = (self._specs[c.row].token_types or bytes(c.num_tokens) for c in plan.chunks)
        return PackedPrompts(self._platform, lengths, b"".join(types))

    def launch(self, plan: StepPlan, hidden: Tensor) -> PooledDownload | None:
        upload = self._platform.upload
        table = [(c.row, c.start, c.num_tokens, self._specs[c.row].length) for c in plan.chunks]
        rows, starts, counts, lengths = np.array(table, np.int64).T.copy()
        offsets = np.concatenate([[0], counts.cumsum()])
        chunks = _Chunks(
            hidden[: offsets[-1]],
            upload(offsets),
            upload((starts == 0)[:, None]),
            upload(np.arange(1, offsets[-1] + 1) + np.repeat(starts - offsets[:-1], counts)),
        )
        own_rows, results = upload(rows), []
        for mode, running in zip(self._modes, self._running, strict=True):
            results.append(chunks.fold(mode, running.index_select(0, own_rows)))
            running.index_copy_(0, own_rows, results[-1])
        if not len(ended := np.flatnonzero(starts + counts == lengths)):
            return None
        index, sizes = upload(ended), upload(lengths[ended, None].astype(np.float32))
        parts = [
            _scale(mode, result.index_select(0, index), sizes)
            for mode, result in zip(self._modes, results, strict=True)
        ]
        vectors = self._model.finish(torch.cat(parts, dim=1))
        return PooledDownload(ended.tolist(), self._platform.download(vectors))


@dataclass
class _Chunks:
    hidden: Tensor
    offsets: Tensor
    """Where each chunk starts in `hidden`, and where the last one ends."""
    is_first: Tensor
    ordinals: Tensor
    """Each token's place in its prompt, from 1."""

    def fold(self, mode: PoolingMode, earlier: Tensor) -> Tensor:
        """Each prompt's running result after its chunk. A first chunk's `earlier` is junk."""
        if mode == "lasttoken":
            return self.hidden.index_select(0, self.offsets[1:] - 1).float()
        if mode == "cls":
            first = self.hidden.index_select(0, self.offsets[:-1]).float()
            return torch.where(self.is_first, first, earlier)
        values = self.hidden.float()
        if mode == "weightedmean":
            values = values * self.ordinals[:, None]
        # `unsafe` skips a check of the offsets that would wait for the device.
        own = torch.segment_reduce(
            values, "max" if mode == "max" else "sum", offsets=self.offsets, unsafe=True
        )
        joined = torch.maximum(own, earlier) if mode == "max" else own + earlier
        return torch.where(self.is_first, own, joined)


def _scale(mode: PoolingMode, folded: Tensor, length: Tensor) -> Tensor:
    match mode:
        case "mean":
            return folded / length
        case "mean_sqrt_len_tokens":
            return folded / length.sqrt()
        case "weightedmean":
            return folded / (length * (length + 1) / 2)
    return folded
