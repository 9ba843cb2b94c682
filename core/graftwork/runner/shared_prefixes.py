"""Finds which requests hold the same leading pages."""

import numpy as np
from numpy.typing import NDArray

from graftwork.api import SharedPrefix


def find_shared_prefixes(
    page_table: NDArray[np.int32],
    rows: NDArray[np.int32],
    lengths: NDArray[np.int32],
    page_size: int,
) -> list[SharedPrefix]:
    """The tree of shared spans within the first `lengths` tokens of `rows`, parents first."""
    first_pages = page_table[rows, 0]
    if len(set(first_pages.tolist())) == len(rows):
        return []
    counts = lengths // page_size
    width = int(counts.max()) + 1
    pages = np.empty((len(rows), width), np.int32)
    pages[:, :-1] = page_table[rows, : width - 1]
    # Ends that are unique to each request make any two differ somewhere.
    pages[np.arange(len(rows)), counts] = -1 - np.arange(len(rows))
    order = pages.view(f"V{pages.strides[0]}").ravel().argsort()
    pages = pages[order]
    common = (pages[1:] != pages[:-1]).argmax(axis=1).tolist()
    return [
        SharedPrefix(start * page_size, end * page_size, order[first:last])
        for start, end, first, last in reversed(_intervals(common))
    ]


def _intervals(common: list[int]) -> list[tuple[int, int, int, int]]:
    """From the pages that sorted neighbours have in common: page range and member range of each
    node of their tree, children first."""
    found = []
    open_nodes = [(0, 0)]
    for index, depth in enumerate([*common, 0]):
        first = index
        while depth < open_nodes[-1][0]:
            end, first = open_nodes.pop()
            found.append((max(depth, open_nodes[-1][0]), end, first, index + 1))
        if depth > open_nodes[-1][0]:
            open_nodes.append((depth, first))
    return found
