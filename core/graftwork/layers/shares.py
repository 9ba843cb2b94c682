"""Which part of a dimension this rank holds. With one rank, every share is whole."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from graftwork.api import AttentionSpec, ConfigurationError, ModelContext
from graftwork.api.exchange import ExpertGroup

_PLAIN_UNIT = 32
_PACKED_UNIT = 128
"""The largest group that formats commonly use."""


@dataclass(frozen=True)
class Share:
    """Runs of a dimension of size `whole`. `a + b` lays two end to end; `a * n` widens each."""

    whole: int
    runs: tuple[range, ...]

    @classmethod
    def of(cls, size: int | Share) -> Share:
        return size if isinstance(size, Share) else cls(size, (range(size),))

    @property
    def size(self) -> int:
        return sum(map(len, self.runs))

    @property
    def is_whole(self) -> bool:
        return self.size == self.whole

    def __add__(self, other: Share) -> Share:
        moved = (range(run.start + self.whole, run.stop + self.whole) for run in other.runs)
        return Share(self.whole + other.whole, (*self.runs, *moved))

    def __mul__(self, width: int) -> Share:
        runs = tuple(range(run.start * width, run.stop * width) for run in self.runs)
        return Share(self.whole * width, runs)

    def take(self, tensor: Tensor, dim: int) -> Tensor:
        """Reads no more of a mapped file than the share."""
        if self.is_whole:
            return tensor
        parts = [tensor.narrow(dim, run.start, len(run)) for run in self.runs]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


@dataclass(frozen=True)
class Heads:
    queries: Share
    kv: Share

    def local(self, spec: AttentionSpec) -> AttentionSpec:
        first = None if self.queries.is_whole else self.kv.runs[0].start
        return replace(
            spec, num_heads=self.queries.size, num_kv_heads=self.kv.size, first_kv_head=first
        )


def split(context: ModelContext, size: int, name: str) -> Share:
    """This rank's share of a dimension that can be cut anywhere. `name` is its key in a config."""
    return splits(context, size, name)[context.ranks.rank if context.ranks else 0]


def splits(context: ModelContext, size: int, name: str, count: int = 0) -> list[Share]:
    """That of every rank. Cuts fall on round numbers, which suit kernels and packed weights."""
    count = count or (context.ranks.size if context.ranks else 1)
    if size < count:
        raise ConfigurationError(f"{name} is {size}, too few for tp_size={count}. Lower tp_size.")
    unit = _PACKED_UNIT if context.quantization else _PLAIN_UNIT
    while size % unit or size // unit < count:
        unit //= 2
    return [Share(size // unit, (run,)) * unit for run in _even_runs(size // unit, count)]


def split_heads(context: ModelContext, num_heads: int, num_kv_heads: int) -> Heads:
    """A KV head stays with its queries. If there are too few, ranks hold copies of one."""
    rank, count = (context.ranks.rank, context.ranks.size) if context.ranks else (0, 1)
    group = num_heads // num_kv_heads
    if num_kv_heads >= count:
        kv = Share(num_kv_heads, (_even_runs(num_kv_heads, count)[rank],))
        return Heads(kv * group, kv)
    holders = _even_runs(count, num_kv_heads)
    if group < max(map(len, holders)):
        raise ConfigurationError(
            f"num_attention_heads is {num_heads}, too few for tp_size={count}. Lower tp_size."
        )
    head = next(index for index, ranks in enumerate(holders) if rank in ranks)
    own = _even_runs(group, len(holders[head]))[holders[head].index(rank)]
    queries = range(head * group + own.start, head * group + own.stop)
    return Heads(Share(num_heads, (queries,)), Share(num_kv_heads, (range(head, head + 1),)))


def split_experts(context: ModelContext, count: int, inner: int) -> tuple[Share, Share]:
    """The experts that this rank holds, and its share of the `inner` size of each."""
    index, cuts = place_in_expert(context)
    own = splits(context, inner, "The experts' intermediate size", cuts)[index]
    if not (group := context.expert_group):
        return Share.of(count), own
    return Share(count, (deal_experts(group, count)[group.exchange.context.ranks.rank],)), own


def place_in_expert(context: ModelContext) -> tuple[int, int]:
    """Which of the ranks that split one expert this is, and how many they are."""
    if group := context.expert_group:
        ranks = group.exchange.context.ranks
        cuts = ranks.size // group.ep_size
        return ranks.rank % cuts, cuts
    return (context.ranks.rank, context.ranks.size) if context.ranks else (0, 1)


def deal_experts(group: ExpertGroup, count: int) -> list[range]:
    """Those of every rank."""
    if count < group.ep_size:
        raise ConfigurationError(
            f"A layer has {count} experts, too few for ep_size={group.ep_size}. Lower ep_size."
        )
    cuts = group.exchange.context.ranks.size // group.ep_size
    return [run for run in _even_runs(count, group.ep_size) for _ in range(cuts)]


def split_layers(context: ModelContext, prefix: str, count: int) -> range:
    """This stage's layers, of those named `{prefix}.{index}`. The others are `elsewhere`."""
    stage = context.stage
    if count < stage.count:
        raise ConfigurationError(
            f"The model has {count} layers, too few for pp_size={stage.count}. Lower pp_size."
        )
    # Counted from the end, since the last stage also samples and so should have the fewest.
    run = _even_runs(count, stage.count)[-1 - stage.index]
    own = range(count - run.stop, count - run.start)
    context.elsewhere.update(f"{prefix}.{index}" for index in range(count) if index not in own)
    return own


def _even_runs(size: int, count: int) -> list[range]:
    return [range(size * index // count, size * (index + 1) // count) for index in range(count)]
