"""Counts what a call leaves on Python's heap."""

import gc
import sys

NUM_CALLS = 50


def blocks_left_by(call):
    """For each call. The interpreter's caches, of a few thousand blocks, may add up to 100."""
    call()
    gc.collect()
    before = sys.getallocatedblocks()
    for _ in range(NUM_CALLS):
        call()
    gc.collect()
    return (sys.getallocatedblocks() - before) / NUM_CALLS
