"""Shows that a model gives transformers' results when its requests are split and batched.

It runs before the checkpoint is read, on random float32 weights. So a refusal is quick, and
neither low precision nor a weight that happens to be zero can hide a fault.
"""

import math
import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from graftwork.api import AttentionSpec
from graftwork_models_transformers.building import install, stored_tensors
from graftwork_models_transformers.errors import UnsupportedError
from graftwork_models_transformers.experts import usual_experts
from graftwork_models_transformers.host_ops import host_ops
from graftwork_models_transformers.network import AttentionCall, Network
from graftwork_models_transformers.specs import find_specs

_LENGTH = 13
_TOLERANCE = 2e-3
"""Relative to the spread of the logits."""
_ATTEMPTS = 3
"""Rounding may tip a router's near tie, but not for every draw of tokens."""
_INDEXES = re.compile("index|[gs]etitem|gather|scatter|take")

Token = tuple[int, int]
"""A request and a position."""


@dataclass(frozen=True)
class Findings:
    specs: list[AttentionSpec]
    host_ops: list[str]
    """The ops that keep a step from being recorded."""


def examine(
    network: Network, vocab_size: int, context_length: int, device: torch.device
) -> Findings:
    """Leaves `network` taken over, and its weights in need of allocation."""
    generator = torch.Generator(device).manual_seed(0)
    _install_random_weights(network.model, generator)
    shape = (_ATTEMPTS, 2, min(_LENGTH, context_length))
    draws = torch.randint(vocab_size, shape, generator=generator, device=device)
    expected = [network.own_logits(token_ids[0]) for token_ids in draws]
    if expected[0].shape != (shape[-1], vocab_size):
        raise UnsupportedError(f"its logits are not one row of vocab_size={vocab_size} a token")
    network.take_over()
    specs = find_specs(network, draws[0, 0], context_length)
    trials = [
        _Trial(network, specs, token_ids, logits, context_length)
        for token_ids, logits in zip(draws, expected, strict=True)
    ]
    for check, fault in _CHECKS:
        if not any(check(trial) for trial in trials):
            raise UnsupportedError(fault)
    return Findings(specs, _host_ops(network, draws[0, 0]))


def _host_ops(network: Network, token_ids: Tensor) -> list[str]:
    def steps() -> None:
        for count in (1, len(token_ids)):
            positions = torch.arange(count, device=token_ids.device)
            network.logits(network.hidden(token_ids[:count], positions, lambda _, c: c.queries))

    with ExitStack() as patches:
        for module in usual_experts(network.model):  # The kernels will run these.
            module.forward = lambda hidden_states, *_, **__: hidden_states
            patches.callback(delattr, module, "forward")
        return host_ops(steps, token_ids.device)


def _install_random_weights(model: Any, generator: torch.Generator) -> None:
    """Tensors of one shape share their memory, so that all of them take about one layer's."""
    made: dict[Any, Tensor] = {}
    for name, like in stored_tensors(model).items():
        is_gain = like.ndim == 1 and not name.endswith("bias")
        if (key := (like.shape, like.dtype, is_gain)) not in made:
            made[key] = _random(like, is_gain, generator)
        install(model, name, made[key])


def _random(like: Tensor, is_gain: bool, generator: torch.Generator) -> Tensor:
    device = generator.device
    if not like.is_floating_point():
        return torch.zeros_like(like, device=device)
    tensor = torch.empty_like(like, dtype=torch.float32, device=device)
    bound = like.shape[-1] ** -0.5 if like.ndim > 1 else 0.2
    center = 0.5 if is_gain else 0.0
    return tensor.uniform_(center - bound, center + bound, generator=generator)


@dataclass
class _Trial:
    """Request 0 is compared with `expected`. Request 1 shares its steps."""

    network: Network
    specs: list[AttentionSpec]
    token_ids: Tensor
    expected: Tensor
    context_length: int

    def whole(self) -> bool:
        return self._agrees([self._own])

    def split(self) -> bool:
        own = self._own
        other = [(1, position) for _, position in own]
        return self._agrees([other[:3] + own[:5], own[5:6], own[6:] + other[3:7]])

    def beside_a_long_request(self) -> bool:
        return self._agrees([[*self._own, (1, self.context_length - 1)]])

    def in_a_long_step(self) -> bool:
        with _LaterRows(len(self._own), self.context_length - len(self._own)):
            try:
                hidden = self._run(self._own, _PlainAttention(self.specs))
            except IndexError:
                return True  # The range only indexes the step's rows.
        return self._matches(self.network.logits(hidden))

    @property
    def _own(self) -> list[Token]:
        return [(0, position) for position in range(len(self.expected))]

    def _agrees(self, steps: Sequence[Sequence[Token]]) -> bool:
        attention = _PlainAttention(self.specs)
        hidden = torch.cat([self._run(step, attention) for step in steps if step])
        rows = [row for row, (request, _) in enumerate(attention.tokens) if request == 0]
        # Last to first, to show that the head too treats each token alone.
        return self._matches(self.network.logits(hidden[rows[::-1]]).flip(0))

    def _run(self, step: Sequence[Token], attention: "_PlainAttention") -> Tensor:
        attention.tokens += step
        requests, positions = torch.tensor(step, device=self.token_ids.device).T
        token_ids = self.token_ids[requests, positions % self.token_ids.shape[1]]
        return self.network.hidden(token_ids, positions, attention)

    def _matches(self, logits: Tensor) -> bool:
        # Some heads rule tokens out with the lowest float.
        usual = self.expected.abs() < 1e9
        error = (logits - self.expected)[usual].abs()
        return bool(len(error) and error.max() <= _TOLERANCE * self.expected[usual].std())


_CHECKS = (
    (
        _Trial.whole,
        "its results differ from transformers' own on a whole sequence, so it keeps state, "
        "numbers positions in its own way or computes another kind of attention",
    ),
    (
        _Trial.split,
        "its results change when a request is split or batched, so a layer keeps state, mixes "
        "tokens outside the attention interface or ignores position_ids",
    ),
    (
        _Trial.beside_a_long_request,
        "its results depend on the longest sequence in the batch, as with longrope. A "
        "context_length within the model's original length avoids that",
    ),
    (_Trial.in_a_long_step, "a layer counts tokens itself, and doesn't read position_ids"),
)


class _PlainAttention:
    """What the engine's attention computes, over all the `tokens` so far."""

    def __init__(self, specs: Sequence[AttentionSpec]) -> None:
        self.tokens: list[Token] = []
        self._specs = specs
        self._calls: list[list[AttentionCall]] = [[] for _ in specs]

    def __call__(self, layer: int, call: AttentionCall) -> Tensor:
        spec, calls, count = self._specs[layer], self._calls[layer], len(call.queries)
        calls.append(call)
        group = spec.num_heads // spec.num_kv_heads
        keys = torch.cat([c.keys for c in calls]).repeat_interleave(group, 1)
        values = torch.cat([c.values for c in calls]).repeat_interleave(group, 1)
        requests, positions = torch.tensor(self.tokens, device=keys.device).T
        age = positions[-count:, None] - positions
        seen = (
            (requests[-count:, None] == requests) & (age >= 0) & (age < (spec.window or math.inf))
        )
        scores = torch.einsum("qhd,khd->hqk", call.queries, keys) * spec.scale
        if spec.softcap:
            scores = (scores / spec.softcap).tanh() * spec.softcap
        scores = scores.masked_fill(~seen, -math.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if spec.sinks:
            total = total.logaddexp(call.extras["s_aux"].view(-1, 1, 1))
        return torch.einsum("hqk,khd->qhd", (scores - total).exp(), values)


class _LaterRows(TorchFunctionMode):
    """Shifts each `arange` over a step's rows, as if `offset` other tokens came before them."""

    def __init__(self, num_rows: int, offset: int) -> None:
        self._num_rows = num_rows
        self._offset = offset
        self._shifted: dict[int, Tensor] = {}
        """The shifted ranges, and the integers computed from them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = tree_leaves((args, kwargs))
        shifted = [index for index, value in enumerate(inputs) if id(value) in self._shifted]
        if any(shifted) and _INDEXES.search(getattr(func, "__name__", "")):
            # Before the op runs, as an accelerator doesn't recover from an index out of range.
            raise IndexError
        result = func(*args, **kwargs or {})
        if is_rows := func is torch.arange and len(result) == self._num_rows:
            result = result + self._offset
        if (is_rows or shifted) and isinstance(result, Tensor) and not result.is_floating_point():
            self._shifted[id(result)] = result
        return result
