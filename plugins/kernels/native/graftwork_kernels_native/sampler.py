"""Draws tokens, with a thread for each request."""

import torch
from torch import Tensor

from graftwork.api import Sampler, SamplerContext, SamplingBatch
from graftwork_kernels_native import ops
from graftwork_kernels_native.library import Library


class NativeSampler(Sampler):
    def __init__(self, context: SamplerContext) -> None:
        super().__init__(context)
        self._library = Library(context.platform, context.options)

    def sample(self, batch: SamplingBatch) -> Tensor:
        library, tables, (requests, vocab) = self._library, batch.tables, batch.logits.shape
        out = library.empty(requests, dtype=torch.int32)
        tensors = (
            batch.logits,
            batch.rows.contiguous(),
            batch.positions.contiguous(),
            tables.temperature,
            tables.top_k,
            tables.top_p,
            tables.min_p,
            tables.seed,
            library.empty(requests, vocab, dtype=torch.float32) if batch.any_random else None,
            out,
        )
        library.launch(ops.Sample(ops.SAMPLE, requests, vocab, *map(library.address, tensors)))
        return out
