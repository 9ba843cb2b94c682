"""Where each part of a page lies in a buffer of slots."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any


class Layout:
    """Views of `flat`, an array or a tensor. `widths` are those of a page's row in each pool."""

    def __init__(self, flat: Any, widths: Sequence[int], page_first: bool) -> None:
        count = len(flat) // sum(widths)
        spans = list(pairwise(accumulate(widths, initial=0)))
        self.blocks: list[Any]
        """Contiguous `[slots, width]`. A page's bytes are its row in each, in turn."""
        self.parts: list[Any]
        """`[slots, width]` for each pool."""
        if page_first:
            self.blocks = [flat.reshape(count, -1)]
            self.parts = [self.blocks[0][:, start:end] for start, end in spans]
        else:
            self.blocks = [flat[a * count : b * count].reshape(count, -1) for a, b in spans]
            self.parts = self.blocks
