"""The causal convolution and the gated delta rule.

Each works on `[sequences, tokens, ...]`: all of a step's single tokens at once, or one longer run.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from graftwork.api import Sequences

_CHUNK = 64


def causal_conv(x: Tensor, weight: Tensor, state: Tensor, sequences: Sequences) -> Tensor:
    return _advance(partial(_convolve, weight), state, sequences, x)


def gated_delta(
    qkv: Tensor, gates: Tensor, decay: Tensor, state: Tensor, sequences: Sequences
) -> Tensor:
    _, heads, key_dim, value_dim = state.shape
    qk, values = qkv.float().tensor_split([qkv.shape[1] - heads * value_dim], dim=1)
    qk = torch.unflatten(qk, 1, (2, -1, key_dim))
    qk = qk * torch.rsqrt(qk.square().sum(-1, keepdim=True) + 1e-6)
    queries, keys = qk.repeat_interleave(heads // qk.shape[2], dim=2).unbind(1)
    strengths, steps = gates.float().chunk(2, dim=1)
    out = _advance(
        _delta_step if sequences.bounds is None else _delta_chunks,
        state,
        sequences,
        queries * key_dim**-0.5,
        keys,
        torch.unflatten(values, 1, (heads, value_dim)),
        strengths.sigmoid().unsqueeze(-1),
        (-decay[0].exp() * functional.softplus(steps + decay[1])).unsqueeze(-1),
    )
    return out.flatten(1).to(qkv.dtype)


def _advance(
    rule: Callable[..., tuple[Tensor, Tensor]], state: Tensor, sequences: Sequences, *inputs: Tensor
) -> Tensor:
    """`rule(states, *inputs)` returns the outputs and the new states."""

    def run(slots: Tensor, *batched: Tensor) -> Tensor:
        out, new = rule(state.index_select(0, slots), *batched)
        state.index_copy_(0, slots, new.to(state.dtype))
        return out.flatten(0, 1)

    slots = sequences.slots.long()
    if sequences.bounds is None:
        return run(slots, *(x.unsqueeze(1) for x in inputs))
    runs = (x.unsqueeze(0).split_with_sizes(list(sequences.lengths), dim=1) for x in inputs)
    return torch.cat([run(*each) for each in zip(slots.unsqueeze(1), *runs, strict=True)])


def _convolve(weight: Tensor, earlier: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    tokens, window = x.shape[1], torch.cat([earlier, x], dim=1)
    total = torch.zeros_like(x, dtype=torch.float32)
    for offset, tap in enumerate(weight.float().unbind(1)):
        total.addcmul_(window[:, offset : offset + tokens], tap)
    return functional.silu(total).to(x.dtype), window[:, tokens:]


def _delta_step(state: Tensor, *token: Tensor) -> tuple[Tensor, Tensor]:
    query, key, value, strength, log_decay = (x.transpose(1, 2) for x in token)
    state = state.float().mul_(log_decay.exp())
    state.addcmul_(key.mT, strength * (value - key @ state))
    return (query @ state).transpose(1, 2), state


def _delta_chunks(state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """What a token writes depends linearly on the writes before it, so a chunk is one solve."""
    tokens = inputs[0].shape[1]
    size = min(tokens, _CHUNK)

    def chunked(x: Tensor) -> Tensor:
        """`[chunks, heads, size, width]`. Padding writes nothing and decays nothing."""
        padded = functional.pad(x[0], (0, 0, 0, 0, 0, -tokens % size))
        return torch.unflatten(padded, 0, (-1, size)).transpose(1, 2)

    queries, keys, values, strengths, log_decays = map(chunked, inputs)
    since_start = log_decays.cumsum(2)
    between = (since_start - since_start.mT).tril().exp().tril()
    kept, kept_to_end = since_start.exp(), (since_start[:, :, -1:] - since_start).exp()
    overlaps = strengths * (keys @ keys.mT) * between
    targets = strengths * torch.cat([values, keys * kept], dim=-1)
    solved = torch.linalg.solve_triangular(overlaps, targets, upper=False, unitriangular=True)
    from_values, from_state = solved.tensor_split([values.shape[-1]], dim=-1)
    scores = (queries @ keys.mT) * between
    queries, keys = queries * kept, keys * kept_to_end
    state, outs = state[0].float(), []
    for chunk in range(queries.shape[0]):
        writes = from_values[chunk] - from_state[chunk] @ state
        outs.append(queries[chunk] @ state + scores[chunk] @ writes)
        state = state * kept[chunk, :, -1:] + keys[chunk].mT @ writes
    return torch.cat(outs, dim=1)[None, :, :tokens].transpose(1, 2), state[None]
