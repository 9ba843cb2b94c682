"""Draws by inverting the cumulative distribution, in the order of the vocabulary.

Probabilities are held as integer weights. Their sums are exact in any order, so no batch size,
thread count or device schedule can move a draw, and a token of weight zero is never drawn.
"""

import numpy as np
import torch
from torch import Tensor

from graftwork.api import Sampler, SamplingBatch
from graftwork_sampling_torch.noise import uniform

# The likeliest token's weight. A sum over eight million tokens still fits in an int64.
TOP_WEIGHT = 2.0**40


class TorchSampler(Sampler):
    def sample(self, batch: SamplingBatch) -> Tensor:
        logits, tables = batch.logits, batch.tables
        top, greedy = logits.max(dim=-1, keepdim=True)
        if not batch.any_random:
            return greedy.flatten().int()

        def column(table: Tensor) -> Tensor:
            return table.index_select(0, batch.rows).unsqueeze(1)

        temperature = column(tables.temperature)
        weights = _weigh(logits, top, temperature)
        if batch.any_filtered:
            ranked = self._sort_descending(logits)
            num_kept = _nucleus_size(_weigh(ranked, top, temperature), column(tables.top_p))
            num_kept = torch.minimum(num_kept, column(tables.top_k)).clamp_(min=1)
            # Cutting by value keeps all the tokens that tie with the last one kept.
            dropped = logits < ranked.gather(1, num_kept - 1)
            dropped |= weights < (column(tables.min_p) * TOP_WEIGHT).long()
            weights.masked_fill_(dropped, 0)

        cumulative = weights.cumsum_(dim=-1)
        total = cumulative[:, -1:]
        point = uniform(column(tables.seed), batch.positions.unsqueeze(1)) * total
        drawn = torch.searchsorted(cumulative, torch.minimum(point.long(), total - 1), right=True)
        # A row has no weight at all if its top logit is not finite.
        return torch.where((temperature > 0) & (total > 0), drawn, greedy).flatten().int()

    def _sort_descending(self, logits: Tensor) -> Tensor:
        platform = self.context.platform
        if logits.is_cpu and platform.allows_host_work():
            # NumPy's sort is vectorized and tracks no indices, but can't be recorded.
            return platform.upload(np.sort(platform.download(logits).wait())[:, ::-1])
        return logits.sort(descending=True).values


def _weigh(logits: Tensor, top: Tensor, temperature: Tensor) -> Tensor:
    # Subtracting first keeps a tiny temperature from overflowing.
    relative = (logits - top).div_(temperature).exp_().nan_to_num_(nan=0.0)
    return relative.mul_(TOP_WEIGHT).long()


def _nucleus_size(ranked_weights: Tensor, top_p: Tensor) -> Tensor:
    """How many leading tokens it takes to reach `top_p` of the weight. Overwrites the weights."""
    cumulative = ranked_weights.cumsum_(dim=-1)
    total = cumulative[:, -1:]
    needed = torch.minimum((top_p.double() * total).ceil_().long(), total)
    return torch.searchsorted(cumulative, torch.where(top_p < 1, needed, total)) + 1
