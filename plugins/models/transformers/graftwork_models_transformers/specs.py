"""Learns what attention each layer needs, from what it asks for in a trial step."""

from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor

from graftwork.api import AttentionSpec
from graftwork_models_transformers.errors import UnsupportedError
from graftwork_models_transformers.network import AttentionCall, Network

_UNDERSTOOD_TENSORS = {"position_ids", "s_aux"}
_OWN_MASK = "it makes or changes its own attention mask, as for ALiBi or sparse attention"


def find_specs(network: Network, token_ids: Tensor, context_length: int) -> list[AttentionSpec]:
    """One for each call of the attention interface in a step, in order."""
    specs = []
    window_of = cache(lambda mask: _window(mask, context_length, token_ids.device))

    def note(_: int, call: AttentionCall) -> Tensor:
        specs.append(_spec(call, window_of))
        return torch.zeros_like(call.queries)

    with network.masks_from(_Mask):
        network.hidden(token_ids, torch.arange(len(token_ids), device=token_ids.device), note)
    if not specs:
        raise UnsupportedError("none of its layers uses transformers' attention interface")
    return specs


class _Mask:
    """Stands in for a mask and keeps its rule, which can then be tried at any position."""

    def __init__(self, mask_function: Callable[..., Tensor], **_: Any) -> None:
        self.rule = mask_function

    def _refuse(self, *_: Any) -> NoReturn:
        raise UnsupportedError(
            "it applies attention masks itself, and not through transformers' attention interface"
        )

    __getattr__ = __getitem__ = __add__ = __radd__ = _refuse

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        cls._refuse(cls)  # type: ignore[arg-type]


def _spec(call: AttentionCall, window_of: Callable[[_Mask], int | None]) -> AttentionSpec:
    extras, layer = call.extras, type(call.module).__name__
    tensors = {name for name, value in extras.items() if isinstance(value, Tensor)}
    if unknown := tensors - _UNDERSTOOD_TENSORS:
        raise UnsupportedError(f"the attention of {layer} takes {' and '.join(sorted(unknown))}")
    if isinstance(call.mask, _Mask):
        window = window_of(call.mask)
    elif call.mask is not None:
        raise UnsupportedError(_OWN_MASK)
    elif extras.get("is_causal", getattr(call.module, "is_causal", True)):
        window = extras.get("sliding_window")
    else:
        raise UnsupportedError(f"the attention of {layer} is bidirectional")
    _, num_heads, head_dim = call.queries.shape
    if call.keys.shape != call.values.shape or num_heads % call.keys.shape[1]:
        raise UnsupportedError(f"the heads of {layer} don't form groups that share keys and values")
    return AttentionSpec(
        num_heads=num_heads,
        num_kv_heads=call.keys.shape[1],
        head_dim=head_dim,
        scale=call.scale,
        window=window,
        softcap=extras.get("softcap") or None,
        sinks=extras.get("s_aux") is not None,
    )


def _window(mask: _Mask, length: int, device: torch.device) -> int | None:
    """The window that explains the mask's rows at the start, the end and that window's edge."""
    keys = torch.arange(length, device=device)
    zero = keys.new_zeros(())

    def row(query: int) -> Tensor:
        return mask.rule(zero, zero, zero + query, keys).expand(length)

    window = int(row(length - 1).sum())
    for query in sorted({0, 1, window - 1, window, window + 1, length // 2, length - 2}):
        if not 0 <= query < length:
            continue
        seen = row(query)
        if seen[query + 1 :].any():
            raise UnsupportedError("its attention is bidirectional")
        if not torch.equal(seen, (keys <= query) & (keys > query - window)):
            raise UnsupportedError(
                "its attention is chunked, or otherwise neither causal nor a sliding window. "
                "A context_length within one chunk avoids that"
            )
    return window if window < length else None
