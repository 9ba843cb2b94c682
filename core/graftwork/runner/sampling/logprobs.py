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
        logprobs = _log_softmax(logits).nan_to_num_(LOGPROB_FLOOR).clamp_min_(LOGPROB_FLOOR)
        if num_top := max(spec.num_top for spec in specs):
            wanted.append(_top_ids(logprobs, num_top))
        ids = torch.cat(wanted, dim=1)
        self._downloads = platform.download(logprobs.gather(1, ids)), platform.download(ids)

    def wait(self) -> list[TokenLogprobs]:
        all_values, all_ids = (download.wait() for download in self._downloads)
        scores, start = [], self._top_start
        # Each row converts only what it asked for, however much a neighbour did.
        for spec, values, ids in zip(self._specs, all_values, all_ids, strict=True):
            top = slice(start, start + spec.num_top)
            own, *chosen = values[: 1 + len(spec.token_ids)].tolist()
            best = list(zip(values[top].tolist(), ids[top].tolist(), strict=True))
            scores.append(TokenLogprobs(own, best, chosen))
        return scores


def _log_softmax(logits: Tensor) -> Tensor:
    """On a GPU the order of a row's sum depends on its alignment, and so on its place."""
    width = logits.shape[1]
    if width % 4:
        logits = torch.nn.functional.pad(logits, (0, -width % 4), value=-torch.inf)
    return logits.log_softmax(dim=-1)[:, :width]


def _top_ids(logprobs: Tensor, count: int) -> Tensor:
    """The likeliest tokens of each row, best first. Equals go by id, as in greedy sampling.

    `topk` alone breaks ties in a way that depends on `count`, and so on the rest of the batch.
    """
    last = logprobs.topk(count).values[:, -1:]
    by_id = -torch.arange(logprobs.shape[1], dtype=torch.float32, device=logprobs.device)
    merit = torch.where(logprobs == last, by_id, -torch.inf).masked_fill_(logprobs > last, 1)
    ids = merit.topk(count, sorted=False).indices.sort().values
    return ids.gather(1, logprobs.gather(1, ids).argsort(descending=True, stable=True))
