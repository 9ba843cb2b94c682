"""Log probabilities of given tokens, with the likeliest alternatives."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from graftwork.api import Platform
from graftwork.transport.messages import LOGPROB_FLOOR, LogprobSpec, TokenLogprobs

ROWS_AT_ONCE = 128
"""Bounds the memory for copies of the logits."""


class Scores:
    """Launches the scoring of one token for each row of `logits`."""

    def __init__(
        self, platform: Platform, logits: Tensor, token_ids: Tensor, specs: Sequence[LogprobSpec]
    ) -> None:
        self._specs = specs
        chosen = np.zeros((len(specs), max(len(spec.token_ids) for spec in specs)), np.int64)
        for row, spec in zip(chosen, specs, strict=True):
            row[: len(spec.token_ids)] = spec.token_ids
        wanted = [token_ids.long()[:, None]]
        if chosen.size:
            wanted.append(platform.upload(chosen))
        self._top_start = 1 + chosen.shape[1]
        logprobs = logits.log_softmax(dim=-1)
        if num_top := max(spec.num_top for spec in specs):
            wanted.append(logprobs.topk(num_top).indices)
        ids = torch.cat(wanted, dim=1)
        values = logprobs.gather(1, ids).nan_to_num(LOGPROB_FLOOR).clamp_min(LOGPROB_FLOOR)
        self._downloads = platform.download(values), platform.download(ids)

    def wait(self) -> list[TokenLogprobs]:
        all_values, all_ids = (download.wait().tolist() for download in self._downloads)
        scores = []
        for spec, values, ids in zip(self._specs, all_values, all_ids, strict=True):
            top = zip(values[self._top_start :], ids[self._top_start :], strict=True)
            # Equal logprobs go by id, as greedy sampling does.
            best = sorted(top, key=lambda entry: (-entry[0], entry[1]))[: spec.num_top]
            scores.append(TokenLogprobs(values[0], best, values[1 : 1 + len(spec.token_ids)]))
        return scores
