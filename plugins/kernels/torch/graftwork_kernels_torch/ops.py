"""The ops, each as the few PyTorch calls that say what it means."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from graftwork.api import Experts, Kernels, LayerKV, Packed, PromptSpans, Routing, Sequences
from graftwork.layers import store_in_pool
from graftwork_kernels_torch import recurrent
from graftwork_kernels_torch.whole_prompts import PackedPrompts

# So many weights are unpacked at a time, which keeps them in a processor's cache.
_UNPACKED_AT_ONCE = 2**20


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

    def packed_linear(self, x: Tensor, weight: Packed, bias: Tensor | None, out: Tensor) -> None:
        step = max(_UNPACKED_AT_ONCE // weight.shape[1], 1)
        for start in range(0, weight.shape[0], step):
            rows = slice(start, start + step)
            plain = weight[rows].unpack().to(x.dtype)
            out[:, rows] = self.linear(x, plain, None if bias is None else bias[rows])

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

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        scores = logits.softmax(-1) if routing.scoring == "softmax" else _sigmoid(logits)
        ranks = scores if routing.bias is None else scores + routing.bias
        if routing.top_groups < routing.num_groups:
            ranks = _keep_best_groups(ranks, routing)
        ids = ranks.topk(routing.top_k).indices
        weights = scores.gather(1, ids)
        if routing.renormalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return ids.int(), weights * routing.scale

    def experts(self, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts) -> Tensor:
        total = torch.zeros_like(x, dtype=torch.float32)
        if not self.context.platform.allows_host_work():
            # A recording can't follow the ids, so every expert computes every token.
            for index in range(experts.down.shape[0]):
                chosen = ids == index
                result = self._expert(x, experts, index) * (weights * chosen).sum(1, keepdim=True)
                total += result.where(chosen.any(1, keepdim=True), 0)
        else:
            for index, tokens, shares in _by_expert(ids, weights):
                total.index_add_(0, tokens, self._expert(x[tokens], experts, index) * shares)
        return total.to(x.dtype)

    def prompt_attention(self, prompts: PromptSpans) -> Callable[[Tensor], Tensor]:
        return PackedPrompts(self.context.platform, prompts.lengths).attend

    def write_kv(self, keys: Tensor, values: Tensor, kv: LayerKV, slots: Tensor) -> None:
        index = slots.long()
        store_in_pool(kv.keys, index, keys)
        store_in_pool(kv.values, index, values)

    def causal_conv(self, x: Tensor, weight: Tensor, state: Tensor, sequences: Sequences) -> Tensor:
        return recurrent.causal_conv(x, weight, state, sequences)

    def gated_delta(
        self, qkv: Tensor, gates: Tensor, decay: Tensor, state: Tensor, sequences: Sequences
    ) -> Tensor:
        return recurrent.gated_delta(qkv, gates, decay, state, sequences)

    def _expert(self, x: Tensor, experts: Experts, index: int) -> Tensor:
        gate_up_bias, down_bias = (
            None if bias is None else bias[index]
            for bias in (experts.gate_up_bias, experts.down_bias)
        )
        projected = self._project(x, experts.gate_up[index], gate_up_bias)
        if experts.activation == "clamped_silu":
            inner = _clamped_silu(projected, experts.alpha, experts.limit)
        else:
            inner = self.gate(projected, experts.activation)
        return self._project(inner, experts.down[index], down_bias)

    def _project(self, x: Tensor, weight: Tensor | Packed, bias: Tensor | None) -> Tensor:
        if isinstance(weight, Tensor):
            return self.linear(x, weight, bias)
        out = x.new_empty(x.shape[0], weight.shape[0])
        self.packed_linear(x, weight, bias, out)
        return out


def _sigmoid(x: Tensor) -> Tensor:
    """Unlike PyTorch's own, it rounds an element alike wherever it lies in the batch."""
    return 1 / (1 + torch.exp(-x))


def _clamped_silu(x: Tensor, alpha: float, limit: float) -> Tensor:
    gate, up = x.float().clamp(max=limit).chunk(2, dim=-1)
    return (gate * _sigmoid(alpha * gate) * (up.clamp(min=-limit) + 1)).to(x.dtype)


def _keep_best_groups(ranks: Tensor, routing: Routing) -> Tensor:
    groups = ranks.view(ranks.shape[0], routing.num_groups, -1)
    merits = groups.topk(routing.group_best).values.sum(-1)
    best = merits.topk(routing.top_groups).indices
    dropped = torch.ones_like(merits, dtype=torch.bool).scatter_(1, best, False)
    return groups.masked_fill(dropped[..., None], -torch.inf).flatten(1)


def _by_expert(ids: Tensor, weights: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each chosen expert with its tokens and a column of their weights. Waits for the device."""
    ordered, places = ids.flatten().sort()
    tokens, shares = places // ids.shape[1], weights.flatten()[places, None]
    start = 0
    for index, count in enumerate(ordered.bincount().tolist()):
        if count:
            yield index, tokens[start : start + count], shares[start : start + count]
        start += count
