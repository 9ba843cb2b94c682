"""The suite for `Kernels` that declare `KV_DTYPES`: writes to a pool of a narrower type."""

from dataclasses import replace
from typing import Any, cast

import pytest
import torch
from torch import Tensor

from graftwork import layers
from graftwork.api import (
    AttentionSpec,
    Batch,
    ConfigurationError,
    KernelContext,
    Kernels,
    LayerKV,
    ModelConfig,
    ModelContext,
)
from graftwork.testing.tensors import KV_DTYPES, TensorContract, Tensors

HIDDEN, HEAD_DIM, SLOTS = 64, 16, 48
# Exact, then just under and just over what both types hold, then past one range or both.
HEAD = [0, 1, -0.375, 20, 1.484375, -2.96875, 1.515625, -6.0625, 448, -448, 520, -900, 4096]
HEAD += [57344, 65280, -65280]


@pytest.mark.parametrize("kv_dtype", KV_DTYPES)
@pytest.mark.parametrize("tokens", [1, 33])
class KVWriteContract(TensorContract):
    """A type that the constructor refuses with `ConfigurationError` is skipped."""

    kind = "kernels"

    def test_write_kv_rounds_and_saturates(
        self, tensors: Tensors, tokens: int, kv_dtype: str
    ) -> None:
        heads = tensors.send(torch.tensor(HEAD).double().repeat(tokens, 1, 1))
        kv, slots = _empty_pool(tensors, kv_dtype), tensors.shuffled(SLOTS)[:tokens]
        self._kernels(tensors, kv_dtype).write_kv(heads, -heads, kv, tensors.send(slots))
        _check_pool(tensors, kv, slots)

    def test_attention_input_rounds_and_saturates_all_but_queries(
        self, tensors: Tensors, tokens: int, kv_dtype: str
    ) -> None:
        context = ModelContext(
            config=ModelConfig(architecture="Bench", vocab_size=1, max_length=1),
            context_length=1,
            device=tensors.platform.device,
            dtype=tensors.dtype,
            kernels=self._kernels(tensors, kv_dtype),
        )
        block = layers.AttentionInput(
            context,
            AttentionSpec(num_heads=1, num_kv_heads=1, head_dim=HEAD_DIM, scale=1.0),
            norm=layers.RMSNorm(context, "norm", HIDDEN, 1e-5),
            qkv=layers.Linear(context, HIDDEN, {"qkv": 3 * HEAD_DIM}, bias=True),
            rotary=layers.Rotary(context, torch.ones(HEAD_DIM // 2)),
        )
        # With no weights and at position 0, the heads are the bias.
        head = torch.tensor(HEAD).double()
        context.weights["norm.weight"].fill_(1)
        context.weights["qkv.weight"].zero_()
        context.weights["qkv.bias"].copy_(tensors.send(torch.cat([head, head, -head])))
        kv, slots = _empty_pool(tensors, kv_dtype), tensors.shuffled(SLOTS)[:tokens]
        zeros = tensors.send(torch.zeros_like(slots))
        batch = Batch(
            token_ids=zeros,
            positions=zeros,
            slots=[tensors.send(slots)],
            kv=[kv],
            attend=cast(Any, None),
        )
        queries = block.run(tensors.send(tensors.normal(tokens, HIDDEN)), batch)
        assert torch.equal(tensors.fetch(queries), head.repeat(tokens, 1, 1))
        _check_pool(tensors, kv, slots)

    def _kernels(self, tensors: Tensors, kv_dtype: str) -> Kernels:
        context = KernelContext(
            platform=tensors.platform, dtype=tensors.dtype, kv_dtype=getattr(torch, kv_dtype)
        )
        try:
            for entry in reversed(self.engine_setup.preferred(self.kind)):
                if entry.name != self.entry.name:
                    context = replace(context, fallback=self.engine_setup.build(entry, context))
            return cast(Kernels, self.build(context))
        except ConfigurationError as refusal:
            pytest.skip(str(refusal))


def _empty_pool(tensors: Tensors, kv_dtype: str) -> LayerKV:
    sevens = torch.full((2, SLOTS // 16, 16, 1, HEAD_DIM), 7.0, dtype=torch.float64)
    keys, values = tensors.send(sevens).to(getattr(torch, kv_dtype))
    return LayerKV(keys, values)


def _check_pool(tensors: Tensors, kv: LayerKV, slots: Tensor) -> None:
    limit = torch.finfo(kv.keys.dtype).max
    stored = torch.tensor(HEAD).clamp(-limit, limit).to(kv.keys.dtype).double()
    for pool, head in ((kv.keys, stored), (kv.values, -stored)):
        expected = torch.full((SLOTS, HEAD_DIM), 7.0, dtype=torch.float64)
        expected[slots] = head
        assert torch.equal(tensors.fetch(pool).view(SLOTS, HEAD_DIM), expected)
