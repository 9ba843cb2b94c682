"""The contract for single ops and fused blocks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from graftwork.api.errors import ConfigurationError
from graftwork.api.providers import Context

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from graftwork.api.attention import LayerKV
    from graftwork.api.hardware import Platform
    from graftwork.api.packed import Packed
    from graftwork.api.recurrence import Sequences


@dataclass(frozen=True, kw_only=True)
class KernelContext(Context):
    platform: Platform
    dtype: torch.dtype
    kv_dtype: torch.dtype | None = None
    """The KV pool's type, if it isn't `dtype`. Only providers with `KV_DTYPES` get one."""
    fallback: Kernels | None = None
    """The next provider on the platform's list."""
    deterministic: bool = False


@dataclass(frozen=True, kw_only=True, eq=False)
class Routing:
    """How a token's logits choose and weigh its experts. The steps apply in the fields' order."""

    scoring: Literal["softmax", "sigmoid"] = "softmax"
    """From logits to scores, over all the experts."""
    bias: Tensor | None = None
    """float32 `[experts]`, added to the scores for choosing, but not for weighing."""
    num_groups: int = 1
    """The experts form this many equal runs."""
    group_best: Literal[1, 2] = 1
    """A group ranks by the sum of its best so many."""
    top_groups: int = 1
    """Only the experts of the best so many groups can be chosen."""
    top_k: int
    """How many are chosen. Their scores are their weights."""
    renormalize: bool = False
    """Divide the weights by their sum plus 1e-20."""
    scale: float = 1.0


@dataclass(frozen=True, kw_only=True, eq=False)
class Experts:
    """Gated feed-forward networks, stacked in contiguous tensors of the model's dtype or packed."""

    gate_up: Tensor | Packed
    """`[experts, 2 * inner, hidden]`: all of an expert's gate rows, then its up rows."""
    down: Tensor | Packed
    """`[experts, hidden, inner]`."""
    gate_up_bias: Tensor | None = None
    """`[experts, 2 * inner]`."""
    down_bias: Tensor | None = None
    """`[experts, hidden]`, added before the expert's result is weighed."""
    activation: str = "silu"
    """One that `Kernels.gate` takes, or `clamped_silu`.

    That is `g * sigmoid(alpha * g) * (clamp(up, -limit, limit) + 1)` for `g = min(gate, limit)`.
    """
    alpha: float = 1.702
    limit: float = 7.0


@dataclass(frozen=True, kw_only=True)
class PromptSpans:
    lengths: Sequence[int]
    """Those of the whole prompts that a step holds, end to end."""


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
        tensors and not copies of them. The `weight` of a `Linear` in it may be `Packed`.
        """
        return self.context.fallback.claim(block) if self.context.fallback else None

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """`x @ weight.T + bias`, for `x` of `[tokens, in]` and `weight` of `[out, in]`."""
        return self.fallback.linear(x, weight, bias)

    def logits(self, x: Tensor, weight: Tensor, out: Tensor) -> None:
        """Write `x @ weight.T` to the contiguous float32 `out`."""
        self.fallback.logits(x, weight, out)

    def packed_linear(self, x: Tensor, weight: Packed, bias: Tensor | None, out: Tensor) -> None:
        """Write `x @ weight.T + bias` to the contiguous `out`, of `x`'s dtype or float32."""
        self.fallback.packed_linear(x, weight, bias, out)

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

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        """Each token's experts, in any order, from float32 `[tokens, experts]` logits.

        Returns int32 ids and float32 weights, both contiguous `[tokens, top_k]`. The logits of
        padding may be NaN, and its ids must still be in range.
        """
        return self.fallback.route(logits, routing)

    def experts(self, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts) -> Tensor:
        """The weighted sum of the chosen experts' results, for `x` of `[tokens, hidden]`.

        `ids` and `weights` are as `route` returns them. Where `Platform.allows_host_work`, this
        one op may wait for the device.
        """
        return self.fallback.experts(x, ids, weights, experts)

    def prompt_attention(self, prompts: PromptSpans) -> Callable[[Tensor], Tensor]:
        """`WholePrompts.attend` for one unrecorded step.

        Each token sees all of its own prompt. Scores are divided by `sqrt(dim)`.
        """
        return self.fallback.prompt_attention(prompts)

    def write_kv(self, keys: Tensor, values: Tensor, kv: LayerKV, slots: Tensor) -> None:
        """Store `[tokens, kv_heads, head_dim]` keys and values in the int32 `slots` of `kv`.

        What is past the range of the pool's type saturates. Not used for a latent pool.
        """
        self.fallback.write_kv(keys, values, kv, slots)

    def causal_conv(self, x: Tensor, weight: Tensor, state: Tensor, sequences: Sequences) -> Tensor:
        """SiLU of each channel's convolution, for `[tokens, channels]` and `[channels, taps]`.

        The last tap weighs the token itself. `state` is `[slots, taps - 1, channels]`: the inputs
        before each sequence, oldest first. It is updated in place.
        """
        return self.fallback.causal_conv(x, weight, state, sequences)

    def gated_delta(
        self, qkv: Tensor, gates: Tensor, decay: Tensor, state: Tensor, sequences: Sequences
    ) -> Tensor:
        """The gated delta rule. Updates `state`, `[slots, heads, key_dim, value_dim]`, in place.

        A row of `qkv` holds the queries, keys and values. A run of heads may share a query and a
        key, which are first divided by `sqrt(sum of squares + 1e-6)`. A row of `gates` holds each
        head's `b`, then each one's `a`. `decay` is float32 `[2, heads]`. For each token:

            S *= exp(-exp(decay[0]) * softplus(a + decay[1]))
            S += outer(k, sigmoid(b) * (v - k @ S))

        Returns `q @ S / sqrt(key_dim)` as `[tokens, heads * value_dim]`.
        """
        return self.fallback.gated_delta(qkv, gates, decay, state, sequences)
