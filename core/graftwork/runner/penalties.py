"""Penalties, logit bias and the minimum-length mask, applied to just the logits that they touch."""

from array import array
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graftwork.api import Platform
from graftwork.scheduler.plan import Admission
from graftwork.transport.messages import SamplingSpec

# Enough to force or ban any token, yet finite after division by the lowest temperature.
_MAX_BIAS = 1e9
_MIN_REPETITION_PENALTY = 1e-6


class _Adjustments:
    """One request's affected tokens: those that it has generated, biased or must not end on."""

    def __init__(self, spec: SamplingSpec) -> None:
        self._spec = spec
        self._num_generated = 0
        self._counts_tokens = bool(
            spec.frequency_penalty or spec.presence_penalty or spec.repetition_penalty != 1
        )
        stops = spec.stop_token_ids if spec.min_new_tokens else frozenset()
        self._num_stops = len(stops)
        self.token_ids = array("q", dict.fromkeys([*stops, *spec.logit_bias]))
        self._index = {token_id: index for index, token_id in enumerate(self.token_ids)}
        self._counts = array("f", [0] * len(self.token_ids))
        biases = [spec.logit_bias.get(token_id, 0.0) for token_id in self.token_ids]
        self._biases = np.clip(biases, -_MAX_BIAS, _MAX_BIAS)

    def observe(self, token_id: int) -> None:
        self._num_generated += 1
        if not self._counts_tokens:
            return
        index = self._index.setdefault(token_id, len(self.token_ids))
        if index == len(self.token_ids):
            self.token_ids.append(token_id)
            self._counts.append(0)
        self._counts[index] += 1

    def terms(self) -> NDArray[np.float32]:
        """For each token: what to subtract, then the repetition factor, then what to add."""
        spec, counts = self._spec, np.array(self._counts)
        terms = np.zeros((3, len(counts)), np.float32)
        terms[0] = spec.frequency_penalty * counts + spec.presence_penalty * (counts > 0)
        if self._num_generated < spec.min_new_tokens:
            terms[0, : self._num_stops] = np.inf
        terms[1] = np.where(counts > 0, max(spec.repetition_penalty, _MIN_REPETITION_PENALTY), 1)
        terms[2, : len(self._biases)] = self._biases
        return terms

    @property
    def active(self) -> bool:
        """Whether it changes any logit now or later."""
        spec = self._spec
        return self._counts_tokens or bool(spec.logit_bias or spec.min_new_tokens)


class Penalties:
    """A step is sampled after the one before is committed, so the host knows every token."""

    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._by_row: dict[int, _Adjustments] = {}

    def admit(self, admission: Admission) -> None:
        self._by_row.pop(admission.row, None)
        adjustments = _Adjustments(admission.sampling)
        if adjustments.active:
            self._by_row[admission.row] = adjustments
            for token_id in admission.output_ids:
                adjustments.observe(token_id)

    def observe(self, rows: Sequence[int], token_ids: Sequence[int]) -> None:
        if self._by_row:
            for row, token_id in zip(rows, token_ids, strict=True):
                if adjustments := self._by_row.get(row):
                    adjustments.observe(token_id)

    def apply(self, logits: Tensor, rows: Sequence[int]) -> None:
        by_row = self._by_row
        affected = (
            [(i, by_row[row]) for i, row in enumerate(rows) if row in by_row] if by_row else []
        )
        if not affected:
            return
        vocab_size = logits.shape[1]
        upload = self._platform.upload
        cells = upload(
            np.concatenate([np.array(a.token_ids) + i * vocab_size for i, a in affected])
        )
        penalty, factor, bias = upload(np.concatenate([a.terms() for _, a in affected], axis=1))
        values = logits.view(-1).index_select(0, cells) - penalty
        values = torch.where(values > 0, values / factor, values * factor) + bias
        logits.view(-1).index_copy_(0, cells, values)
