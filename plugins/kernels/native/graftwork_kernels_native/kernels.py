"""Claims each dense block, and serves the ops that read weights."""

import logging
from collections.abc import Callable
from functools import partial

from torch import Tensor

from graftwork.api import Batch, Experts, KernelContext, Kernels, Packed
from graftwork.layers import AttentionInput, GatedProjection, ResidualProjection
from graftwork_kernels_native import ops
from graftwork_kernels_native.experts import apply_experts
from graftwork_kernels_native.library import Library
from graftwork_kernels_native.projection import Projector

logger = logging.getLogger("graftwork")


def build(context: KernelContext) -> Kernels:
    if context.dtype in ops.MODEL_TYPES:
        return NativeKernels(context)
    logger.warning("The native kernels take only bfloat16 and float32, which are much faster.")
    return Kernels(context)


class NativeKernels(Kernels):
    def __init__(self, context: KernelContext) -> None:
        super().__init__(context)
        self._library = Library(context.platform, context.options)
        self._library.ask_for_recording()
        self._project = Projector(self._library, context.dtype)

    def claim(self, block: object) -> Callable[..., Tensor] | None:
        # A subclass may compute something else.
        if type(block) is AttentionInput and not self.context.kv_dtype and _has_usual_heads(block):
            return partial(self._attention_input, block)
        if type(block) is GatedProjection and block.activation in ops.ACTIVATIONS:
            gating = ops.Gating(ops.ACTIVATIONS[block.activation])
            return partial(self._gated_projection, block, gating)
        if type(block) is ResidualProjection:
            return partial(self._residual_projection, block)
        return None

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self._project.takes(x, weight, bias):
            return self._project(x, weight, bias)
        return super().linear(x, weight, bias)

    def logits(self, x: Tensor, weight: Tensor, out: Tensor) -> None:
        if self._project.takes(x, weight) and _holds(out, x, weight):
            self._project(x, weight, None, out=out)
        else:
            super().logits(x, weight, out)

    def packed_linear(self, x: Tensor, weight: Packed, bias: Tensor | None, out: Tensor) -> None:
        if self._project.takes(x, weight, bias) and _holds(out, x, weight):
            self._project(x, weight, bias, out=out)
        else:
            super().packed_linear(x, weight, bias, out)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        project = self._project
        if project.is_rows(x) and project.is_plain(weight) and weight.shape == x.shape[1:]:
            return project.rms_norm(x, weight, eps)
        return super().rms_norm(x, weight, eps)

    def gate(self, x: Tensor, activation: str) -> Tensor:
        if self._project.is_rows(x):
            return self._project.gate(x, ops.Gating(ops.ACTIVATIONS[activation]))
        return super().gate(x, activation)

    def experts(self, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts) -> Tensor:
        if self._project.takes(x, experts.gate_up, experts.gate_up_bias):
            return apply_experts(self.context.platform, self._project, x, ids, weights, experts)
        return super().experts(x, ids, weights, experts)

    def _attention_input(self, block: AttentionInput, hidden: Tensor, batch: Batch) -> Tensor:
        weight, bias = block.qkv.weight, block.qkv.bias
        if not self._project.takes(hidden, weight, bias):
            return block.run_by_ops(hidden, batch)
        library, address, spec = self._library, self._library.address, block.spec
        qkv, tokens = self._project(hidden, weight, bias, norm=block.norm), hidden.shape[0]
        queries = library.empty(tokens, spec.num_heads, spec.head_dim, dtype=hidden.dtype)
        norms, kv = (block.query_norm, block.key_norm), batch.kv[block.layer]
        table = block.rotary.table.contiguous()
        positions, slots = batch.positions.int().contiguous(), batch.slots[block.layer].contiguous()
        op = ops.Heads(
            ops.HEADS,
            ops.TYPES[hidden.dtype],
            tokens,
            spec.num_heads,
            spec.num_kv_heads,
            spec.head_dim,
            address(qkv),
            *(address(norm.weight) if norm else None for norm in norms),
            *(norm.eps if norm else 0 for norm in norms),
            address(table),
            table.shape[1],
            address(positions),
            address(slots),
            address(queries),
            address(kv.keys),
            address(kv.values),
        )
        library.launch(op)
        return queries

    def _gated_projection(
        self, block: GatedProjection, gating: ops.Gating, hidden: Tensor
    ) -> Tensor:
        weight, bias = block.gate_up.weight, block.gate_up.bias
        if not self._project.takes(hidden, weight, bias):
            return block.run_by_ops(hidden)
        return self._project(hidden, weight, bias, norm=block.norm, gating=gating)

    def _residual_projection(self, block: ResidualProjection, x: Tensor, hidden: Tensor) -> Tensor:
        weight, bias = block.linear.weight, block.linear.bias
        if not (self._project.takes(x, weight, bias) and _holds(hidden, x, weight)):
            return block.run_by_ops(x, hidden)
        return self._project(x, weight, bias, out=hidden, accumulate=True)


def _holds(out: Tensor, x: Tensor, weight: Tensor | Packed) -> bool:
    fits = out.shape == (x.shape[0], weight.shape[0])
    return fits and out.dtype in ops.MODEL_TYPES and out.is_contiguous()


def _has_usual_heads(block: AttentionInput) -> bool:
    spec, norms = block.spec, filter(None, (block.query_norm, block.key_norm))
    outputs = (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim
    return block.qkv.outputs == outputs and all(n.weight.shape == (spec.head_dim,) for n in norms)
