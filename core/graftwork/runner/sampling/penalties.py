"""Penalties, logit bias and the minimum-length mask, applied to just the logits that they touch."""

import math
from array import array
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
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
        self._banned = spec.stop_token_ids if spec.min_new_tokens else frozenset()
        self._counts = Counter[int]()
        self._index: dict[int, int] = {}
        self.token_ids = array("q")
        self.terms = array("f")
        """For each token: what to subtract, then the repetition factor, then what to add."""
        for token_id in {*self._banned, *spec.logit_bias}:
            self._update(token_id)

    def observe(self, token_id: int) -> None:
        self._num_generated += 1
        if self._counts_tokens:
            self._counts[token_id] += 1
            self._update(token_id)
        if self._num_generated == self._spec.min_new_tokens:
            allowed, self._banned = self._banned, frozenset()
            for stop_id in allowed:
                self._update(stop_id)

    def _update(self, token_id: int) -> None:
        spec, count = self._spec, self._counts[token_id]
        penalty, factor = 0.0, 1.0
        if count:
            penalty = spec.frequency_penalty * count + spec.presence_penalty
            factor = max(spec.repetition_penalty, _MIN_REPETITION_PENALTY)
        if token_id in self._banned:
            penalty = math.inf
        bias = max(-_MAX_BIAS, min(spec.logit_bias.get(token_id, 0.0), _MAX_BIAS))
        index = self._index.setdefault(token_id, len(self.token_ids))
        if index == len(self.token_ids):
            self.token_ids.append(token_id)
        self.terms[3 * index : 3 * index + 3] = array("f", (penalty, factor, bias))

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

    def __contains__(self, row: int) -> bool:
        return row in self._by_row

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
        indices, each = zip(*affected, strict=True)
        starts = np.repeat(np.array(indices) * logits.shape[1], [len(a.token_ids) for a in each])
        token_ids = np.frombuffer(b"".join([a.token_ids for a in each]), np.int64)
        terms = np.frombuffer(b"".join([a.terms for a in each]), np.float32)
        cells = self._platform.upload(starts + token_ids)
        penalty, factor, bias = self._platform.upload(terms.reshape(-1, 3)).unbind(1)
        values = logits.view(-1).index_select(0, cells) - penalty
        values = torch.where(values > 0, values / factor, values * factor) + bias
        logits.view(-1).index_copy_(0, cells, values)
