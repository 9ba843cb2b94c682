"""Accepts more drafts than the draws would, which changes what is generated."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from graftwork.api import Platform
from graftwork.transport.messages import SamplingSpec

_COIN_SIDES = 2**24


@dataclass(frozen=True)
class Leniency:
    """A draft of probability `p` is taken if `p >= outright`, else with chance `p / divisor`."""

    platform: Platform
    outright: float
    divisor: float

    def amender(
        self, specs: Sequence[SamplingSpec], positions: Sequence[int], guesses: Sequence[int | None]
    ) -> Callable[[Tensor, Tensor], Tensor] | None:
        """What puts such drafts in the place of the draws. Greedy requests stay exact."""
        ids, terms = [], []
        for index, (spec, position, guess) in enumerate(
            zip(specs, positions, guesses, strict=True)
        ):
            if guess is not None and spec.temperature:
                coin = hash((spec.seed, position)) % _COIN_SIDES / _COIN_SIDES
                ids.append((index, guess))
                terms.append((min(spec.temperature, 1e30), coin))
        return partial(self._amend, np.array(ids), np.array(terms, np.float32)) if ids else None

    def _amend(self, ids: np.ndarray, terms: np.ndarray, logits: Tensor, drawn: Tensor) -> Tensor:
        indices, guesses = self.platform.upload(ids).unbind(1)
        temperatures, coins = self.platform.upload(terms).unbind(1)
        scaled = logits.index_select(0, indices).div_(temperatures[:, None])
        chance = scaled.softmax(1).gather(1, guesses[:, None])[:, 0]
        # The draw has hit the draft with that chance already, so the coin adds only the rest.
        by_coin = coins * (1 - chance) * self.divisor < chance * (1 - self.divisor)
        taken = ((chance >= self.outright) | by_coin) & (chance > 0)
        amended = torch.where(taken, guesses.to(drawn.dtype), drawn.index_select(0, indices))
        return drawn.index_copy(0, indices, amended)
