"""Chooses how a projection of several tokens is tiled, or leaves it to the vendor's library."""

from dataclasses import replace
from functools import lru_cache

from graftwork_kernels_triton.device import Gpu
from graftwork_kernels_triton.matmul import Tile


@lru_cache(maxsize=4096)
def choose_tile(
    gpu: Gpu, tokens: int, rows: int, inputs: int, itemsize: int, gated: bool, deterministic: bool
) -> Tile | None:
    if not deterministic:
        return _fit(gpu, Tile(16, 32, 256, 4, 4, 1024), itemsize) if tokens <= 16 else None
    if tokens <= 64:
        return _fit(gpu, Tile(64, 32, 128, 4, 6), itemsize)
    if tokens <= 512:
        return _fit(gpu, Tile(128, 64, 64, 4, 6), itemsize)
    return _fit(gpu, Tile(128, 256, 64, 8, 3), itemsize)


def _fit(gpu: Gpu, tile: Tile, itemsize: int) -> Tile:
    """Tiles are sized for 16-bit values on the largest GPUs."""
    depth = tile.depth * 2 // itemsize
    stage_bytes = (tile.tokens + tile.rows) * depth * itemsize
    return replace(tile, depth=depth, stages=min(tile.stages, gpu.shared_memory // stage_bytes))
