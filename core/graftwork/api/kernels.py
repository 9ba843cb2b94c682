"""The contract for single ops and fused blocks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from graftwork.api.errors import ConfigurationError
from graftwork.api.providers import Context

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from graftwork.api.attention import LayerKV
    from graftwork.api.hardware import Platform


@dataclass(frozen=True, kw_only=True)
class KernelContext(Context):
    platform: Platform
    dtype: torch.dtype
    fallback: Kernels | None = None
    """The next provider on the platform's list."""
    deterministic: bool = False


class Kernels:
    """Override the ops that you have; the others go to the next provider.

    An op leaves its inputs unchanged unless it says otherwise, never waits for the device, and
    accepts inputs that are contiguous in their last dimension alone.
    """

    def __init__(self, context: KernelContext) -> None:
        self.context = context

    @property
    def fallback(self) -> Kernels:
        if self.context.fallback is None:
            raise ConfigurationError(
                f"{type(self).__name__} lacks an op that this model needs, and no other kernel "
                "provider is installed. Install one that has every op."
            )
        return self.context.fallback

    def claim(self, block: object) -> Callable[..., Tensor] | None:
        """Offer a replacement for `block.run_by_ops`, for a block from `graftwork.layers`.

        Asked once, before the weights are loaded. They are written in place, so keep the block's
        tensors and not copies of them.
        """
        return self.context.fallback.claim(block) if self.context.fallback else None

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """`x @ weight.T + bias`, for `x` of `[tokens, in]` and `weight` of `[out, in]`."""
        return self.fallback.linear(x, weight, bias)

    def logits(self, x: Tensor, weight: Tensor, out: Tensor) -> None:
        """Write `x @ weight.T` to the contiguous float32 `out`."""
        self.fallback.logits(x, weight, out)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Normalize the last dimension of `x` in float32, then scale it by `weight`."""
        return self.fallback.rms_norm(x, weight, eps)

    def rotate(self, x: Tensor, positions: Tensor, table: Tensor) -> Tensor:
        """Rotary embedding of `[tokens, heads, head_dim]`, as a contiguous tensor.

        A row of the float32 `table` holds a position's cosines, then its sines. Element `i` pairs
        with `i + width / 2`, and elements past the table's width pass through.
        """
        return self.fallback.rotate(x, positions, table)

    def gate(self, x: Tensor, activation: str) -> Tensor:
        """`activation(first half) * second half`, for `silu`, `gelu` or `gelu_tanh`."""
        return self.fallback.gate(x, activation)

    def write_kv(self, keys: Tensor, values: Tensor, kv: LayerKV, slots: Tensor) -> None:
        """Store `[tokens, kv_heads, head_dim]` keys and values in the int32 `slots` of `kv`."""
        self.fallback.write_kv(keys, values, kv, slots)
