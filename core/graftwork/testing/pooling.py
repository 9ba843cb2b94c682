"""The suite for a `Pooler`."""

from collections.abc import Sequence
from itertools import pairwise
from typing import ClassVar

import numpy as np
import pytest
import torch
from torch import Tensor

from graftwork.api import (
    Batch,
    Model,
    ModelConfig,
    ModelContext,
    Pooler,
    PoolerContext,
    PoolingConfig,
    PromptChunks,
)
from graftwork.layers import Linear
from graftwork.testing.tensors import TensorContract, Tensors, usual_kernels

_LENGTHS = (9, 1, 30)


class _Body(Model):
    hidden_size = 32

    def classifier(self, num_labels: int) -> Linear:
        return Linear(self.context, self.hidden_size, {"score": num_labels}, plain=True)

    def forward(self, batch: Batch) -> Tensor:
        pytest.fail("A pooler is given the hidden states, and must not run the model.")

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        pytest.fail("A model that pools has no logits.")


@pytest.mark.parametrize("bidirectional", [False, True])
class PoolerContract(TensorContract):
    kind = "pooler"
    config: ClassVar[PoolingConfig] = PoolingConfig()
    """What the checkpoint asks for."""

    @pytest.fixture
    def pooler(self, tensors: Tensors, bidirectional: bool) -> Pooler:
        """For states that are 32 wide. Its weights are random."""
        context = ModelContext(
            config=ModelConfig(architecture="Body", vocab_size=8, max_length=64),
            context_length=64,
            device=tensors.platform.device,
            dtype=tensors.dtype,
            kernels=usual_kernels(self, tensors.platform, tensors.dtype),
            is_embedding=True,
        )
        pooler: Pooler = self.build(
            PoolerContext(model=_Body(context), config=self.config, bidirectional=bidirectional)
        )
        for weight in context.weights.values():
            weight.copy_(tensors.send(tensors.normal(*weight.shape, std=0.2)))
        return pooler

    def pool(self, pooler: Pooler, tensors: Tensors, prompts: Sequence[Tensor]) -> Tensor:
        """The vectors of whole prompts, from their hidden states. Both are on the host."""
        states = _fold(pooler, tensors, [prompt.double() for prompt in prompts], [0] * len(prompts))
        return _finish(pooler, tensors, states, [len(prompt) for prompt in prompts])

    def test_vectors_are_as_declared(self, pooler: Pooler, tensors: Tensors) -> None:
        vectors = self.pool(pooler, tensors, _prompts(tensors))
        assert vectors.isfinite().all(), "Did it read `earlier` for a first chunk?"
        assert not torch.equal(vectors[0], vectors[1])
        assert pooler.size == len(self.config.labels) or not self.config.labels
        if pooler.normalizes:
            assert (vectors.norm(dim=1) - 1).abs().max() < 1e-4

    def test_a_vector_ignores_its_batch(self, pooler: Pooler, tensors: Tensors) -> None:
        prompts = _prompts(tensors)
        alone = torch.cat([self.pool(pooler, tensors, [prompt]) for prompt in prompts])
        tensors.assert_close(self.pool(pooler, tensors, prompts), alone)

    def test_chunks_agree_with_the_whole(self, pooler: Pooler, tensors: Tensors) -> None:
        other, _, prompt = _prompts(tensors)
        states = None
        for start, end in pairwise([0, 1, 12, 13, len(prompt)]):
            states = _fold(pooler, tensors, [other, prompt[start:end]], [0, start], states)
        assert states is not None
        vectors = _finish(pooler, tensors, states, [len(other), len(prompt)])
        tensors.assert_close(vectors, self.pool(pooler, tensors, [other, prompt]))

    def test_a_prefix_can_be_skipped_if_declared(self, pooler: Pooler, tensors: Tensors) -> None:
        if not pooler.reads_last_token_only:
            pytest.skip("It reads every token.")
        prompt = _prompts(tensors)[-1]
        states = _fold(pooler, tensors, [prompt[-1:]], [len(prompt) - 1])
        vectors = _finish(pooler, tensors, states, [len(prompt)])
        tensors.assert_close(vectors, self.pool(pooler, tensors, [prompt]))


def _prompts(tensors: Tensors) -> list[Tensor]:
    return [tensors.normal(length, _Body.hidden_size) for length in _LENGTHS]


def _fold(
    pooler: Pooler,
    tensors: Tensors,
    parts: Sequence[Tensor],
    starts: Sequence[int],
    earlier: Tensor | None = None,
) -> Tensor:
    upload, shape = tensors.platform.upload, (len(parts), pooler.state_size)
    places = [
        np.arange(start, start + len(part)) for start, part in zip(starts, parts, strict=True)
    ]
    chunks = PromptChunks(
        hidden=tensors.send(hidden := torch.cat(list(parts))),
        positions=upload(np.concatenate(places)),
        offsets=upload(np.cumsum([0, *map(len, parts)])),
        is_first=upload(np.array(starts)[:, None] == 0),
        earlier=upload(np.full(shape, np.nan, np.float32)) if earlier is None else earlier,
    )
    states = pooler.fold(chunks)
    assert (states.dtype, states.shape) == (torch.float32, shape)
    unchanged = hidden.to(tensors.dtype).double()
    assert torch.equal(tensors.fetch(chunks.hidden), unchanged), "The hidden states were changed."
    return states


def _finish(pooler: Pooler, tensors: Tensors, states: Tensor, lengths: Sequence[int]) -> Tensor:
    vectors = pooler.finish(states, tensors.platform.upload(np.array(lengths, np.float32)[:, None]))
    assert (vectors.dtype, vectors.shape) == (torch.float32, (len(lengths), pooler.size))
    return tensors.fetch(vectors)
