"""Claims each block, and picks its kernels by the number of tokens."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from graftwork.api import Batch, Experts, KernelContext, Kernels, Packed, Routing, Sequences
from graftwork.layers import (
    AttentionInput,
    GatedProjection,
    MixtureOfExperts,
    ResidualProjection,
    RMSNorm,
)
from graftwork_kernels_triton import matvec, rowwise
from graftwork_kernels_triton.convolution import causal_conv
from graftwork_kernels_triton.delta import gated_delta
from graftwork_kernels_triton.device import describe
from graftwork_kernels_triton.experts import add_by_expert, add_by_token
from graftwork_kernels_triton.heads import finish_heads
from graftwork_kernels_triton.matmul import matmul
from graftwork_kernels_triton.routing import route
from graftwork_kernels_triton.tiling import choose_tile

_MATVEC_BYTES = 28 * 2**20


class TritonKernels(Kernels):
    def __init__(self, context: KernelContext) -> None:
        super().__init__(context)
        self._gpu = describe(context.platform.device)

    def claim(self, block: object) -> Callable[..., Tensor] | None:
        if any(isinstance(getattr(part, "weight", None), Packed) for part in vars(block).values()):
            return None
        # A subclass may compute something else.
        if type(block) is AttentionInput and _has_usual_heads(block):
            return partial(self._attention_input, block)
        if type(block) is GatedProjection:
            return partial(self._gated_projection, block)
        if type(block) is ResidualProjection:
            return partial(self._residual_projection, block)
        if type(block) is MixtureOfExperts:
            return partial(self._mixture_of_experts, block)
        return None

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._project(x, weight, bias, x.new_empty(x.shape[0], weight.shape[0]))

    def logits(self, x: Tensor, weight: Tensor, out: Tensor) -> None:
        self._project(x, weight, None, out)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rowwise.rms_norm(self._gpu, x, weight, eps)

    def gate(self, x: Tensor, activation: str) -> Tensor:
        return rowwise.gate(self._gpu, x, activation)

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        return route(self._gpu, logits, routing)

    def experts(self, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts) -> Tensor:
        return self._add_experts(x, ids, weights, experts, x.new_zeros(x.shape))

    def causal_conv(self, x: Tensor, weight: Tensor, state: Tensor, sequences: Sequences) -> Tensor:
        return causal_conv(self._gpu, x, weight, state, sequences)

    def gated_delta(
        self, qkv: Tensor, gates: Tensor, decay: Tensor, state: Tensor, sequences: Sequences
    ) -> Tensor:
        return gated_delta(self._gpu, qkv, gates, decay, state, sequences)

    def _mixture_of_experts(self, block: MixtureOfExperts, hidden: Tensor) -> Tensor:
        x, router = self.rms_norm(hidden, block.norm.weight, block.norm.eps), block.router
        logits = x.new_empty(x.shape[0], router.plain_weight.shape[0], dtype=torch.float32)
        self._project(x, router.plain_weight, router.bias, logits)
        ids, weights = self.route(logits, block.routing)
        return self._add_experts(x, ids, weights, block.experts, hidden.contiguous())

    def _add_experts(
        self, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts, out: Tensor
    ) -> Tensor:
        # With so few choices, tokens seldom meet in an expert.
        apart = x.shape[0] == 1 or (x.shape[0] <= 4 and 4 * ids.numel() <= experts.down.shape[0])
        add = add_by_token if apart and not self.context.deterministic else add_by_expert
        add(self._gpu, x, ids, weights, experts, out)
        return out

    def _attention_input(self, block: AttentionInput, hidden: Tensor, batch: Batch) -> Tensor:
        tokens, qkv = hidden.shape[0], block.qkv
        if self._suits_matvec(tokens, qkv.plain_weight) and not block.query_norm:
            return matvec.attention_input(self._gpu, block, hidden, batch)
        projected = hidden.new_empty(tokens, qkv.plain_weight.shape[0])
        self._project(hidden, qkv.plain_weight, qkv.bias, projected, norm=block.norm)
        return finish_heads(self._gpu, block, projected, batch)

    def _gated_projection(self, block: GatedProjection, hidden: Tensor) -> Tensor:
        weight, bias = block.gate_up.plain_weight, block.gate_up.bias
        out = hidden.new_empty(hidden.shape[0], weight.shape[0] // 2)
        return self._project(hidden, weight, bias, out, block.norm, block.activation)

    def _residual_projection(self, block: ResidualProjection, x: Tensor, hidden: Tensor) -> Tensor:
        linear = block.linear
        return self._project(
            x, linear.plain_weight, linear.bias, hidden.contiguous(), accumulate=True
        )

    def _suits_matvec(self, tokens: int, weight: Tensor) -> bool:
        """Each token reads the weights again, which only pays while launches cost more."""
        if self.context.deterministic:
            return False  # They sum in an order of their own.
        return tokens == 1 or (tokens <= 4 and tokens * weight.nbytes <= _MATVEC_BYTES)

    def _project(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        out: Tensor,
        norm: RMSNorm | None = None,
        activation: str | None = None,
        accumulate: bool = False,
    ) -> Tensor:
        """Returns the result, which is in `out` unless there is an `activation`."""
        gpu, tokens, weight = self._gpu, x.shape[0], weight.contiguous()
        if self._suits_matvec(tokens, weight):
            matvec.matvec(
                gpu, x, weight, bias, out, norm=norm, activation=activation, accumulate=accumulate
            )
            return out
        if norm:
            x = self.rms_norm(x, norm.weight, norm.eps)
        gated, deterministic = activation is not None, self.context.deterministic
        if tile := choose_tile(gpu, tokens, *weight.shape, x.itemsize, gated, deterministic):
            matmul(gpu, tile, x, weight, bias, out, activation=activation, accumulate=accumulate)
            return out
        if activation:
            return self.gate(torch.nn.functional.linear(x, weight, bias), activation)
        return _project_by_library(x, weight, bias, out, accumulate)


def _project_by_library(
    x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, accumulate: bool
) -> Tensor:
    if accumulate:
        out.addmm_(x, weight.T)
        return out if bias is None else out.add_(bias)
    if out.dtype == x.dtype:
        if bias is not None:
            return torch.addmm(bias, x, weight.T, out=out)
        return torch.mm(x, weight.T, out=out)
    if x.is_cuda:
        torch.mm(x, weight.T, out_dtype=out.dtype, out=out)
    else:
        out.copy_(x @ weight.T)
    return out if bias is None else out.add_(bias)


def _has_usual_heads(block: AttentionInput) -> bool:
    """An even width, and either no per-head norms or two alike."""
    norms = {norm and (norm.eps, *norm.weight.shape) for norm in (block.query_norm, block.key_norm)}
    return block.spec.head_dim % 2 == 0 and len(norms) == 1
