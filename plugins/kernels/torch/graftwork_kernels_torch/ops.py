"""The ops, each as the few PyTorch calls that say what it means."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from graftwork.api import Kernels, LayerKV


class TorchKernels(Kernels):
    activations: Mapping[str, Callable[[Tensor], Tensor]] = {
        "silu": functional.silu,
        "gelu": functional.gelu,
        "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    }

    def claim(self, block: object) -> None:
        """Blocks run op by op: a later provider's fused code would bypass these ops."""

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return functional.linear(x, weight, bias)

    def logits(self, x: Tensor, weight: Tensor, out: Tensor) -> None:
        out.copy_(self.linear(x, weight, None))

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return functional.rms_norm(x.float(), x.shape[-1:], eps=eps).to(x.dtype) * weight

    def rotate(self, x: Tensor, positions: Tensor, table: Tensor) -> Tensor:
        cos, sin = table.index_select(0, positions).unsqueeze(1).chunk(2, dim=-1)
        half = cos.shape[-1]
        first, second, rest = x.tensor_split([half, 2 * half], dim=-1)
        parts = [first * cos - second * sin, second * cos + first * sin, rest]
        return torch.cat(parts, dim=-1).to(x.dtype)

    def gate(self, x: Tensor, activation: str) -> Tensor:
        gate, up = x.chunk(2, dim=-1)
        return self.activations[activation](gate).mul_(up)

    def write_kv(self, keys: Tensor, values: Tensor, kv: LayerKV, slots: Tensor) -> None:
        index = slots.long()
        kv.keys.flatten(0, 1).index_copy_(0, index, keys)
        kv.values.flatten(0, 1).index_copy_(0, index, values)
