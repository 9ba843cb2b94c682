"""Has a pooler reduce each prompt to one vector, and keeps its state between chunks."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from graftwork.api import (
    Batch,
    ConfigurationError,
    Download,
    Model,
    Platform,
    Pooler,
    PoolerContext,
    PromptChunks,
    PromptSpans,
    WholePrompts,
)
from graftwork.api.failures import name_of
from graftwork.scheduler.plan import StepPlan
from graftwork.transport.messages import PoolingInfo, PoolingSpec


class PoolingModel(Model):
    """A model, with a pooler in the place of its logits."""

    def __init__(self, context: PoolerContext, build: Callable[[PoolerContext], Pooler]) -> None:
        self._body = body = context.model
        super().__init__(body.context)
        self.recordable = body.recordable and not context.bidirectional
        self.hidden_size = body.hidden_size
        labels, earlier = context.config.labels, set(self.context.weights)
        self.pooler = pooler = build(context)
        self._own_weights = self.context.weights.keys() - earlier
        if labels and pooler.size != len(labels):
            raise ConfigurationError(
                f"This model has {len(labels)} labels, and {name_of(pooler)} gives {pooler.size} "
                "values. Choose another pooler."
            )
        self.info = PoolingInfo(
            config=context.config,
            size=pooler.size,
            bidirectional=context.bidirectional,
            uses_cache=pooler.reads_last_token_only and not context.bidirectional,
            normalizes=pooler.normalizes,
        )

    def weight_name(self, stored_name: str) -> str | None:
        is_own = stored_name in self._own_weights
        return stored_name if is_own else self._body.weight_name(stored_name)

    def forward(self, batch: Batch) -> Tensor:
        return self._body.forward(batch)

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        raise NotImplementedError("A model that pools has no logits.")


@dataclass
class PooledDownload:
    chunks: list[int]
    """The indices of those that end their prompts."""
    vectors: Download

    def wait(self) -> dict[int, bytes]:
        return {i: v.tobytes() for i, v in zip(self.chunks, self.vectors.wait(), strict=True)}


class PoolingStage:
    def __init__(self, platform: Platform, model: PoolingModel, num_rows: int) -> None:
        self._platform = platform
        self._model = model
        self._pooler = model.pooler
        self._specs: dict[int, PoolingSpec] = {}
        shape = (num_rows, model.pooler.state_size)
        self._states = torch.zeros(shape, dtype=torch.float32, device=platform.device)

    def prepare(self, plan: StepPlan) -> WholePrompts | None:
        """Take in the plan's new requests, and give what a bidirectional model needs for it."""
        self._specs.update((a.row, a.pooling) for a in plan.admissions if a.pooling)
        if not self._model.info.bidirectional:
            return None
        types = b"".join(self._specs[c.row].token_types or bytes(c.num_tokens) for c in plan.chunks)
        lengths = [chunk.num_tokens for chunk in plan.chunks]
        return WholePrompts(
            token_types=self._platform.upload(np.frombuffer(types, np.uint8).astype(np.int32)),
            attend=self._model.context.kernels.prompt_attention(PromptSpans(lengths=lengths)),
        )

    def launch(self, plan: StepPlan, hidden: Tensor) -> PooledDownload | None:
        if not self._model.context.stage.is_last:
            return None
        upload, pooler = self._platform.upload, self._pooler
        table = [(c.row, c.start, c.num_tokens, self._specs[c.row].length) for c in plan.chunks]
        rows, starts, counts, lengths = np.array(table, np.int64).T.copy()
        offsets, own_rows = np.concatenate([[0], counts.cumsum()]), upload(rows)
        chunks = PromptChunks(
            hidden=hidden[: offsets[-1]],
            positions=upload(np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], counts)),
            offsets=upload(offsets),
            is_first=upload((starts == 0)[:, None]),
            earlier=self._states.index_select(0, own_rows),
        )
        states = self._checked(pooler.fold(chunks), len(rows), pooler.state_size)
        self._states.index_copy_(0, own_rows, states)
        if not len(ended := np.flatnonzero(starts + counts == lengths)):
            return None
        sizes = upload(lengths[ended, None].astype(np.float32))
        vectors = pooler.finish(states.index_select(0, upload(ended)), sizes)
        vectors = self._checked(vectors, len(ended), pooler.size).contiguous()
        return PooledDownload(ended.tolist(), self._platform.download(vectors))

    def _checked(self, result: object, *shape: int) -> Tensor:
        if not (torch.is_tensor(result) and (result.dtype, result.shape) == (torch.float32, shape)):
            raise TypeError(f"a pooler must return a float32 tensor of the shape {shape}")
        return result
