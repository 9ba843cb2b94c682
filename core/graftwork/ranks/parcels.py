"""Disaggregation across ranks: the KV of all of them passes through the leader's buffer.

A stage's ranks join and split their heads on their devices. Its first rank and the leader exchange
the result from host to host.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from graftwork.api import SideWork
from graftwork.ranks.mesh import Mesh
from graftwork.ranks.messages import Parcel
from graftwork.ranks.steps import LeadingSteps
from graftwork.runner.parcels import Parcels
from graftwork.runner.runner import Runner


class LeadingParcels:
    def __init__(self, parcels: Parcels, mesh: Mesh, steps: LeadingSteps, runner: Runner) -> None:
        self._parcels = parcels
        self._channel = channel = mesh.channel
        self._steps = steps
        self._runner = runner
        firsts = range(mesh.width, channel.size, mesh.width)
        earlier = [(rank, tuple(shape)) for rank in firsts for shape in channel.take_report(rank)]
        self._holders = [rank for rank, _ in earlier]
        """Of each pool that an earlier stage has."""
        parcels.shapes[:0] = [shape for _, shape in earlier]

    def launch(self, pages: list[int], parts: list[Tensor], inbound: bool) -> SideWork:
        """In the steps' own queue, since collectives must keep one order with theirs."""
        carried = list(zip(parts, self._holders, strict=False))
        self._channel.send(Parcel(pages, inbound))
        wait = self._channel.carry(carried, sends=inbound)
        self._parcels.copy(pages, parts[len(carried) :], inbound)
        return _InOrder(self._steps, [_marker(self._runner), wait])


class _InOrder(SideWork):
    def __init__(self, steps: LeadingSteps, waits: list[Callable[[], object]]) -> None:
        self._steps = steps
        self._num_before = steps.num_announced
        self._waits = waits

    def is_done(self) -> bool:
        # To ask sooner would be to wait for an earlier stage's steps.
        if self._steps.num_launched < self._num_before:
            return False
        while self._waits:
            self._waits.pop(0)()
        return True

    def join(self) -> None:
        """It is in the one queue already."""


class FollowingParcels:
    def __init__(self, parcels: Parcels, mesh: Mesh, runner: Runner) -> None:
        self._parcels = parcels
        self._channel = mesh.channel
        self._runner = runner
        self._is_first = mesh.channel.rank % mesh.width == 0
        if self._is_first:
            mesh.channel.report(parcels.shapes)

    def obey(self, order: Parcel) -> None:
        parcels, pages = self._parcels, order.pages
        if not (self._is_first and pages):
            parcels.copy(pages, None, order.inbound)
            return
        parts = [torch.empty(len(pages), size, dtype=torch.uint8) for size in parcels.part_bytes]
        carried = [(part, 0) for part in parts]
        if order.inbound:
            self._channel.carry(carried, sends=False)()
        parcels.copy(pages, parts, order.inbound)
        if not order.inbound:
            _marker(self._runner)()
            self._channel.carry(carried, sends=True)()


def _marker(runner: Runner) -> Callable[[], object]:
    """What waits for the work that has been launched so far."""
    return runner.platform.download(runner.inputs.last_tokens[:1]).wait
