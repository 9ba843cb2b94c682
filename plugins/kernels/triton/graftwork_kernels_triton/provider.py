"""Claims each block, and serves each op."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from graftwork.api import Batch, Experts, KernelContext, Kernels, Packed, Routing, Sequences
from graftwork.layers import AttentionInput, GatedProjection, MixtureOfExperts, ResidualProjection
from graftwork_kernels_triton import matvec, rowwise
from graftwork_kernels_triton.convolution import causal_conv
from graftwork_kernels_triton.delta import gated_delta
from graftwork_kernels_triton.device import describe
from graftwork_kernels_triton.experts import add_by_expert, add_by_token
from graftwork_kernels_triton.heads import finish_heads
from graftwork_kernels_triton.projection import Projector
from graftwork_kernels_triton.routing import route


class TritonKernels(Kernels):
    def __init__(self, context: KernelContext) -> None:
        super().__init__(context)
        self._gpu = describe(context.platform.device)
        self._project = Projector(self._gpu, context.deterministic)

    def claim(self, block: object) -> Callable[..., Tensor] | None:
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
        return self._project(x, weight, bias)

    def logits(self, x: Tensor, weight: Tensor, out: Tensor) -> None:
        self._project(x, weight, None, out=out)

    def packed_linear(self, x: Tensor, weight: Packed, bias: Tensor | None, out: Tensor) -> None:
        self._project(x, weight, bias, out=out)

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
        logits = x.new_empty(x.shape[0], router.outputs, dtype=torch.float32)
        self._project(x, router.plain_weight, router.bias, out=logits)
        ids, weights = self.route(logits, block.routing)
        return self._add_experts(x, ids, weights, block.experts, hidden.contiguous())

    def _add_experts(
        self, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts, out: Tensor
    ) -> Tensor:
        # With so few choices, tokens seldom meet in an expert.
        apart = x.shape[0] == 1 or (x.shape[0] <= 4 and 4 * ids.numel() <= experts.down.shape[0])
        if apart and not self.context.deterministic:
            add_by_token(self._gpu, x, ids, weights, experts, out)
        else:
            add_by_expert(self._gpu, x, ids, weights, experts, out, self.context.deterministic)
        return out

    def _attention_input(self, block: AttentionInput, hidden: Tensor, batch: Batch) -> Tensor:
        qkv = block.qkv
        if self._project.suits_matvec(hidden.shape[0], qkv.weight) and not block.query_norm:
            return matvec.attention_input(self._gpu, block, hidden, batch)
        projected = self._project(hidden, qkv.weight, qkv.bias, norm=block.norm)
        return finish_heads(self._gpu, block, projected, batch)

    def _gated_projection(self, block: GatedProjection, hidden: Tensor) -> Tensor:
        weight, bias = block.gate_up.weight, block.gate_up.bias
        return self._project(hidden, weight, bias, norm=block.norm, activation=block.activation)

    def _residual_projection(self, block: ResidualProjection, x: Tensor, hidden: Tensor) -> Tensor:
        weight, bias = block.linear.weight, block.linear.bias
        return self._project(x, weight, bias, out=hidden.contiguous(), accumulate=True)


def _has_usual_heads(block: AttentionInput) -> bool:
    """An even width, and either no per-head norms or two alike."""
    norms = {norm and (norm.eps, *norm.weight.shape) for norm in (block.query_norm, block.key_norm)}
    return block.spec.head_dim % 2 == 0 and len(norms) == 1
