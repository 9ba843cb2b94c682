"""Calls a transformers model in two halves, with attention of the caller's choosing."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionMaskInterface, PreTrainedConfig, PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from graftwork_models_transformers.errors import UnsupportedError


@dataclass(frozen=True)
class AttentionCall:
    """What one layer asks of transformers' attention interface."""

    module: nn.Module
    queries: Tensor
    """`[tokens, heads, head_dim]`. The keys and values are padded to the same `head_dim`."""
    keys: Tensor
    values: Tensor
    scale: float
    mask: Any
    extras: dict[str, Any]


Attend = Callable[[int, AttentionCall], Tensor]
"""Gets the number of calls before this one in the step, and returns a tensor like the queries."""


class Network:
    """A step's tokens, of however many requests, go in as one sequence with their positions."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._name = f"graftwork_{id(self)}"
        self._trunk: Any = None
        self._trunk_output: Any = None

    def own_logits(self, token_ids: Tensor) -> Tensor:
        """What transformers computes for one whole sequence. Call this before `take_over`.

        It also shows which submodule is the trunk, whose output the head turns into logits.
        """

        def note(module: nn.Module, _: Any, output: Any) -> None:
            if getattr(output, "last_hidden_state", None) is not None:
                self._trunk, self._trunk_output = module, type(output)  # The outermost ends last.

        with ExitStack() as hooks:
            for module in self.model.modules():
                if isinstance(module, PreTrainedModel) and module is not self.model:
                    hooks.enter_context(module.register_forward_hook(note))
            logits: Tensor = self.model(input_ids=token_ids[None], use_cache=False).logits[0]
        return logits

    def take_over(self) -> None:
        """From now on, the model's attention works only inside `hidden`."""
        if self._trunk is None:
            raise UnsupportedError("it has no base model that returns a last_hidden_state")
        for module in self.model.modules():
            if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
                config._attn_implementation = self._name

    def hidden(self, token_ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        # Registered for just this call, so that transformers is left as it was found.
        ALL_ATTENTION_FUNCTIONS[self._name] = _Interface(attend, len(token_ids))
        try:
            output = self._trunk(
                input_ids=token_ids.long()[None],
                position_ids=positions.long()[None],
                use_cache=False,
            )
        finally:
            ALL_ATTENTION_FUNCTIONS.pop(self._name)
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """Run the whole model around a trunk that returns `hidden`: its head, scaling and cap."""
        token_ids = hidden.new_zeros(1, len(hidden), dtype=torch.long)
        self._trunk.forward = lambda *_, **__: self._trunk_output(last_hidden_state=hidden[None])
        try:
            logits: Tensor = self.model(input_ids=token_ids, use_cache=False).logits[0]
        finally:
            del self._trunk.forward
        return logits

    @contextmanager
    def masks_from(self, make_mask: Callable[..., Any]) -> Iterator[None]:
        """Outside this, transformers builds no masks for the model."""
        AttentionMaskInterface.register(self._name, make_mask)
        try:
            yield
        finally:
            del AttentionMaskInterface._global_mapping[self._name]


class _Interface:
    """An attention function for one step. Its tensors are `[1, heads, tokens, head_dim]`."""

    def __init__(self, attend: Attend, num_tokens: int) -> None:
        self._attend = attend
        self._num_tokens = num_tokens
        self._num_calls = 0

    def __call__(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any = None,
        scaling: float | None = None,
        **extras: Any,
    ) -> tuple[Tensor, None]:
        parts = query, key, value
        if any((part.shape[0], part.shape[2]) != (1, self._num_tokens) for part in parts):
            raise UnsupportedError(f"{type(module).__name__} attends to more than the tokens")
        width = max(part.shape[-1] for part in parts)
        queries, keys, values = (_by_token(part, width) for part in parts)
        scale = query.shape[-1] ** -0.5 if scaling is None else float(scaling)
        call = AttentionCall(module, queries, keys, values, scale, attention_mask, extras)
        out = self._attend(self._num_calls, call)
        self._num_calls += 1
        # A copy, as the next call reuses the memory and a module may keep its result.
        out = out[None, ..., : value.shape[-1]]
        return out.to(value.dtype, copy=True, memory_format=torch.contiguous_format), None


def _by_token(heads: Tensor, width: int) -> Tensor:
    heads = heads[0].transpose(0, 1)
    if missing := width - heads.shape[-1]:
        heads = nn.functional.pad(heads, (0, missing))
    return heads.contiguous()
