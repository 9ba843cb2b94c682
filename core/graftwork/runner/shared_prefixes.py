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
    spans = zip(rows.tolist(), counts.tolist(), strict=True)
    keys = [page_table[row, :count].tobytes() for row, count in spans]
    order = np.array(sorted(range(len(keys)), key=keys.__getitem__))
    common = _common_pages(page_table, rows[order], counts[order])
    return [
        SharedPrefix(start * page_size, end * page_size, order[first:last])
        for start, end, first, last in reversed(_intervals(common))
    ]


def _common_pages(
    page_table: NDArray[np.int32], rows: NDArray[np.int32], counts: NDArray[np.int32]
) -> list[int]:
    """How many pages each row shares with the next, by bisection: a page implies all before it."""
    limits = np.minimum(counts[:-1], counts[1:])
    common = np.zeros_like(limits)
    for bit in reversed(range(int(limits.max()).bit_length())):
        trial = np.minimum(common + (1 << bit), limits)
        same = page_table[rows[:-1], trial - 1] == page_table[rows[1:], trial - 1]
        common = np.where(same, trial, common)
    return list(common.tolist())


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
