"""The contract for drawing tokens from logits."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

from graftwork.api.providers import Context

if TYPE_CHECKING:
    from torch import Tensor

    from graftwork.api.hardware import Platform

_MASKED_AT_ONCE = 64
"""Bounds the memory for copies of the logits."""


@dataclass(frozen=True, kw_only=True)
class SamplingTables:
    """Each running request's parameters, in fixed contiguous device tensors indexed by row."""

    temperature: Tensor
    """float32. Zero is greedy and takes the lowest id among equals; others are 1e-6 or more."""
    top_k: Tensor
    """int32. The vocabulary size turns it off."""
    top_p: Tensor
    """float32. One turns it off."""
    min_p: Tensor
    """float32. Zero turns it off."""
    seed: Tensor
    """int64, not negative."""


@dataclass(frozen=True, kw_only=True)
class SamplingBatch:
    logits: Tensor
    """Contiguous float32 `[requests, vocab]`, with masked tokens at minus infinity. Read-only."""
    rows: Tensor
    """int32 `[requests]`: where each request's parameters are in `tables`."""
    positions: Tensor
    """int32 `[requests]`: the position that each drawn token will have."""
    tables: SamplingTables
    any_random: bool = True
    """False promises that every request is greedy."""
    any_filtered: bool = True
    """False promises that no request uses top-k, top-p or min-p."""


@dataclass(frozen=True, kw_only=True)
class SamplerContext(Context):
    platform: Platform
    vocab_size: int


class Sampler(ABC):
    def __init__(self, context: SamplerContext) -> None:
        self.context = context

    @abstractmethod
    def sample(self, batch: SamplingBatch) -> Tensor:
        """Draw int32 `[requests]` ids, without waiting for the device.

        A draw depends on the request's seed, position, parameters and logits, and on nothing else.
        Filters are judged on `softmax(logits / temperature)` and intersected: a token stays if
        fewer than `top_k` tokens are strictly likelier, those hold less than `top_p` together,
        and it has at least `min_p` of the top probability. Rows of NaN still give a valid id.
        """

    def mask(self, logits: Tensor, indices: Tensor, masks: Tensor) -> None:
        """Set the logits that `masks` forbid to minus infinity, without waiting for the device.

        `logits` is as in `SamplingBatch`, and the distinct int64 `indices` name the row of it for
        each of the contiguous int32 `masks`, which are laid out as `graftwork.api.grammar` says.
        """
        import torch

        bits = 1 << torch.arange(8, dtype=torch.uint8, device=logits.device)
        for start in range(0, len(indices), _MASKED_AT_ONCE):
            rows, words = (part[start : start + _MASKED_AT_ONCE] for part in (indices, masks))
            forbidden = (words.view(torch.uint8)[:, :, None] & bits).flatten(1) == 0
            kept = logits.index_select(0, rows)
            kept.masked_fill_(forbidden[:, : logits.shape[1]], -torch.inf)
            logits.index_copy_(0, rows, kept)
