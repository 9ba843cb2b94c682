"""Attention in both directions, within each of the prompts that a step holds end to end."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from graftwork.api import Platform

_LEAST_FILL = 0.75
"""No prompt of a group is shorter than this share of its longest."""


class PackedPrompts:
    """Prompts of similar length are padded to the same, and served in one call."""

    def __init__(self, platform: Platform, lengths: Sequence[int]) -> None:
        upload, sizes = platform.upload, np.array(lengths)
        starts = sizes.cumsum() - sizes
        self._groups: list[tuple[Tensor, Tensor | None]] = []
        places, num_padded = np.empty(sizes.sum(), np.int64), 0
        for members in _group_by_length(sizes):
            own = sizes[members, None]
            columns = np.arange(own.max())
            is_real = columns < own
            # Padding repeats the prompt's last token, so that no prompt reads another's values.
            tokens = starts[members, None] + np.minimum(columns, own - 1)
            mask = None if is_real.all() else upload(is_real[:, None, None])
            self._groups.append((upload(tokens), mask))
            places[tokens[is_real]] = num_padded + np.flatnonzero(is_real)
            num_padded += tokens.size
        self._places = upload(places)

    def attend(self, qkv: Tensor) -> Tensor:
        results = []
        for tokens, mask in self._groups:
            padded = qkv.index_select(0, tokens.flatten()).view(*tokens.shape, *qkv.shape[1:])
            queries, keys, values = padded.permute(2, 0, 3, 1, 4)
            attended = functional.scaled_dot_product_attention(queries, keys, values, mask)
            results.append(attended.transpose(1, 2).flatten(0, 1))
        return torch.cat(results).index_select(0, self._places)


def _group_by_length(sizes: NDArray[np.int64]) -> Iterator[NDArray[np.intp]]:
    remaining = np.argsort(-sizes, kind="stable")
    while len(remaining):
        count = np.count_nonzero(sizes[remaining] >= _LEAST_FILL * sizes[remaining[0]])
        yield remaining[:count]
        remaining = remaining[count:]
