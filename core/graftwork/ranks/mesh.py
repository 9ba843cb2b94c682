"""Which groups a rank is in, and which part of the model that gives it.

A replica's ranks form one block for each stage. The leader's block is the last stage, so that
logits come to be where the scheduler, the grammars and the sampler are. The others follow in order.
"""

from contextlib import ExitStack
from typing import Any

import torch

from graftwork.api import ExchangeContext, Platform, Rendezvous, Stage, TokenExchange
from graftwork.api.exchange import ExpertGroup
from graftwork.ranks.channel import Channel
from graftwork.ranks.collectives import (
    Collectives,
    OrderedCollectives,
    Wire,
    device_group,
    host_group,
)
from graftwork.ranks.member import Member
from graftwork.registry import Setup
from graftwork.registry.settings import DeterminismOptions, ReplicaOptions
from graftwork.runner.part import Part, asks_for_exchange


class Mesh:
    """Making a group waits for its members, so all ranks make theirs in the same order."""

    def __init__(
        self, setup: Setup, member: Member, platform: Platform, dp_rank: int, cleanup: ExitStack
    ) -> None:
        self._setup = setup
        self._layout = layout = setup.get(ReplicaOptions)
        self._platform = platform
        self._cleanup = cleanup
        self.channel = member.channel
        self.everyone = member.channel
        """With the ranks of the replicas that share this one's experts."""
        self.partners: Channel | None = None
        """Between the leaders of those."""
        self.width = layout.num_ranks // layout.pp_size
        """The ranks of one stage."""
        block, self._offset = divmod(self.channel.rank, self.width)
        self.stage = Stage((block - 1) % layout.pp_size, layout.pp_size)
        wide = self._meet_partners(member, dp_rank) if layout.num_partners > 1 else None
        self._choose_route()
        self.ranks = holders = None
        if self.width > 1:
            name = f"stage {self.stage.index}"
            self.ranks = holders = self._ranks(member.rendezvous, self._offset, self.width, name)
        if wide:
            rank = dp_rank % layout.num_partners * self.width + self._offset
            holders = self._ranks(wide, rank, layout.tp_size, f"experts {self.stage.index}")
        self.inlet: Wire | None = None
        self.outlet: Wire | None = None
        if self.stage.count > 1:
            self._lay_wires(member.rendezvous)
        self.part = Part(
            ranks=self.ranks,
            expert_group=self._expert_group(holders) if holders else None,
            stage=self.stage,
            leads=not self.channel.rank,
            num_ranks=self.channel.size,
            least=self.everyone.least,
            gather=self.everyone.gather,
        )

    def _meet_partners(self, member: Member, dp_rank: int) -> Rendezvous:
        count, size = self._layout.num_partners, self.channel.size
        index, rendezvous = dp_rank % count, member.among(count)
        with member.deadline():
            self.everyone = Channel(
                rendezvous, index * size + self.channel.rank, count * size, "everyone"
            )
        if not self.channel.rank:
            self.partners = Channel(rendezvous, index, count, "leaders")
        return rendezvous

    def _choose_route(self) -> None:
        """Ranks that share a device go through the host, since a device's own backend can't."""
        platform, context = self._platform, self._platform.context
        is_alone = context.all_device_indices.count(context.device_index) == 1
        [self._is_direct] = self.everyone.least([is_alone and platform.collectives != "gloo"])
        self._where = platform.device if self._is_direct else torch.device("cpu")
        if not self._is_direct and self._layout.tp_size > 1:
            platform.recorder = None  # A recording can't hold the host's work.

    def _group(self, rendezvous: Rendezvous, rank: int, size: int, name: str) -> Any:
        if not self._is_direct:
            return host_group(rendezvous, rank, size, name)
        group = device_group(self._platform, rendezvous, rank, size, name)
        self._cleanup.callback(group.abort)
        return group

    def _ranks(self, rendezvous: Rendezvous, rank: int, size: int, name: str) -> Collectives:
        is_ordered = self._setup.get(DeterminismOptions).enable_deterministic_inference
        kind = OrderedCollectives if is_ordered else Collectives
        return kind(self._group(rendezvous, rank, size, name), self._where)

    def _lay_wires(self, rendezvous: Rendezvous) -> None:
        """Each rank feeds its like in the next stage, and the leader sends tokens to the first."""
        own, count = self.stage.index, self.stage.count
        for sender in sorted((own, (own - 1) % count)):
            if sender == count - 1 and self._offset:
                continue
            pair = self._group(rendezvous, int(sender != own), 2, f"wire {sender} {self._offset}")
            wire = Wire(pair, self._where, depth=2 * count)  # A step sends up to two tensors.
            if sender == own:
                self.outlet = wire
            else:
                self.inlet = wire

    def _expert_group(self, holders: Collectives) -> ExpertGroup | None:
        setup, ep_size = self._setup, self._layout.ep_size
        if holders is self.ranks and ep_size == 1 and not asks_for_exchange(setup):
            return None  # Then experts are split like any other layer.
        context = ExchangeContext(ranks=holders, twins=self.ranks)
        exchange: TokenExchange = setup.build(setup.choose("exchange"), context)
        if not exchange.recordable:
            self._platform.recorder = None
        if exchange.whole_experts and ep_size == 1:
            ep_size = holders.size
        return ExpertGroup(exchange=exchange, ep_size=ep_size)
