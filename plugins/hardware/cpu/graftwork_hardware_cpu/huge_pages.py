"""Moves weights to huge pages. A decode step reads them all, and so misses the TLB on each page."""

import ctypes
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

_SETTINGS = Path("/sys/kernel/mm/transparent_hugepage")
_MADV_COLLAPSE = 25


def move_to_huge_pages(tensors: Iterable[Tensor]) -> None:
    """Their addresses and contents stay. It needs Linux 6.1, and does nothing elsewhere."""
    try:
        if "[never]" in (_SETTINGS / "enabled").read_text():
            return
        size = int((_SETTINGS / "hpage_pmd_size").read_text())
    except (OSError, ValueError):
        return
    pages: set[int] = set()
    for storage in (tensor.untyped_storage() for tensor in tensors):
        start, end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        if storage.nbytes() >= size // 16:  # Anything smaller may lie alone in its page.
            pages.update(range(start // size, -(-end // size)))
    advise = ctypes.CDLL(None).madvise
    advise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    # One by one, since it stops at a page that it can't move.
    for page in pages:
        advise(page * size, size, _MADV_COLLAPSE)
