"""Chooses how a projection of several tokens is tiled, or leaves it to the vendor's library."""

from dataclasses import replace
from functools import lru_cache

from graftwork_kernels_triton.device import Gpu, ceil_div, power_of_two
from graftwork_kernels_triton.matmul import Tile

# Finest first. All have at least 64 tokens, so that all use the same matrix instruction.
_ONE_WAVE = (
    Tile(tokens=64, rows=32, depth=128, warps=4, stages=6),
    Tile(tokens=64, rows=64, depth=128, warps=4, stages=5),
    Tile(tokens=128, rows=64, depth=64, warps=4, stages=6),
    Tile(tokens=128, rows=128, depth=64, warps=8, stages=6),
)
_FEW_TOKENS = Tile(tokens=64, rows=128, depth=64, warps=4, stages=4)
# For a large gated matrix. On the narrow ones, no such tile is faster than the first above.
_HANDFUL = Tile(tokens=16, rows=64, depth=256, warps=4, stages=3, ahead=256)
_LARGE_BYTES = 16 * 2**20
_MANY_TOKENS = Tile(tokens=128, rows=256, depth=64, warps=8, stages=4)
# By the number of tokens, each with how many of its programs share a processor.
_UNPACKING = {
    16: (Tile(tokens=16, rows=64, depth=256, warps=4, stages=3), 7),
    32: (Tile(tokens=32, rows=64, depth=128, warps=4, stages=3), 7),
    64: (Tile(tokens=64, rows=128, depth=128, warps=8, stages=3), 3),
    128: (Tile(tokens=128, rows=128, depth=128, warps=8, stages=3), 1),
}


@lru_cache(maxsize=4096)
def choose_tile(
    gpu: Gpu, tokens: int, rows: int, inputs: int, itemsize: int, gated: bool, deterministic: bool
) -> Tile | None:
    """Ours win where memory is the limit, and where the gate costs much beside the product."""
    fills_the_device = rows // _ONE_WAVE[0].rows >= gpu.processors // 2
    memory_bound = tokens <= (128 if gated else 64) and fills_the_device
    shallow_gate = gated and inputs <= 1024 and tokens >= 1024
    if not (deterministic or memory_bound or shallow_gate):
        return None
    is_large = rows * inputs * itemsize >= _LARGE_BYTES
    if gated and is_large and tokens <= _HANDFUL.tokens and not deterministic:
        return _fit(gpu, _HANDFUL, itemsize)
    wide = _FEW_TOKENS if tokens <= 64 else _MANY_TOKENS
    return _fit(gpu, _one_wave(gpu, tokens, rows) or wide, itemsize)


@lru_cache(maxsize=4096)
def choose_rounded_tile(gpu: Gpu, tokens: int, rows: int, grouped: bool) -> Tile:
    """For 8-bit inputs. Scales by group need a depth of one group, and twice the registers."""
    many = _ONE_WAVE[-1] if grouped else _MANY_TOKENS
    tile = _fit(gpu, _one_wave(gpu, tokens, rows) or (_FEW_TOKENS if tokens <= 64 else many), 1)
    return replace(tile, depth=128) if grouped else tile


@lru_cache(maxsize=4096)
def choose_packed_tile(gpu: Gpu, tokens: int, itemsize: int, deterministic: bool) -> Tile:
    """Each tile of tokens unpacks the weights again, so one tile takes as many as it can."""
    height = 64 if deterministic else min(max(power_of_two(tokens), 16), 128)
    return _fit(gpu, _UNPACKING[height][0], itemsize)


def choose_splits(gpu: Gpu, tile: Tile, tokens: int, rows: int) -> int:
    """As many as give each processor the programs that it can hold at once."""
    programs = ceil_div(tokens, tile.tokens) * ceil_div(rows, tile.rows)
    return max(min(_UNPACKING[tile.tokens][1] * gpu.processors // programs, 8), 1)


def choose_expert_tile(gpu: Gpu, tokens_each: int, itemsize: int) -> Tile:
    return _fit(gpu, _FEW_TOKENS if tokens_each <= 96 else _MANY_TOKENS, itemsize)


def _one_wave(gpu: Gpu, tokens: int, rows: int) -> Tile | None:
    for tile in _ONE_WAVE:
        if ceil_div(tokens, tile.tokens) * ceil_div(rows, tile.rows) <= gpu.processors:
            return tile
    return None


def _fit(gpu: Gpu, tile: Tile, itemsize: int) -> Tile:
    """Tiles are sized for 16-bit values on the largest GPUs."""
    depth = tile.depth * 2 // itemsize
    stage_bytes = (tile.tokens + tile.rows) * depth * itemsize
    return replace(tile, depth=depth, stages=min(tile.stages, gpu.shared_memory // stage_bytes))
