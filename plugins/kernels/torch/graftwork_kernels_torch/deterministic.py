"""Ops whose result for a token doesn't depend on the other tokens in the step.

Libraries choose how to order a sum from the shape of the whole problem, so every op with a sum
runs on tiles of one fixed shape.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from graftwork_kernels_torch.ops import TorchKernels

TILE_TOKENS = 16


def _by_tiles(op: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    tokens, *middle, width = x.shape
    # The order of a row's sum may also follow the row's alignment in memory.
    padded = x.new_zeros(tokens + -tokens % TILE_TOKENS, *middle, width + -width % 16)[..., :width]
    padded[:tokens] = x
    return torch.cat([op(tile) for tile in torch.split(padded, TILE_TOKENS)])[:tokens]


# PyTorch's own activations round differently in the scalar tail of a vectorized loop, and where
# the tails fall depends on the batch. Its exp, erf and tanh treat every element alike.


def _silu(x: Tensor) -> Tensor:
    return x / (1 + torch.exp(-x))


def _gelu(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + torch.erf(x * math.sqrt(0.5)))


def _gelu_tanh(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


class DeterministicKernels(TorchKernels):
    activations = {"silu": _silu, "gelu": _gelu, "gelu_tanh": _gelu_tanh}

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        linear = super().linear
        return _by_tiles(lambda tile: linear(tile, weight, bias), x)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        rms_norm = super().rms_norm
        return _by_tiles(lambda tile: rms_norm(tile, weight, eps), x)

    def gate(self, x: Tensor, activation: str) -> Tensor:
        return super().gate(x.float(), activation).to(x.dtype)
