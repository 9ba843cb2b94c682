"""Cuts a rank's part out of a matrix, plain or packed."""

from dataclasses import dataclass, replace
from math import gcd

from torch import Tensor

from graftwork.api import Matrix, Packed, Packing
from graftwork.layers.shares import Share


@dataclass(frozen=True)
class Cut:
    """`matrix` describes the whole, as the checkpoint has it."""

    matrix: Matrix
    rows: Share
    inputs: Share
    experts: Share | None = None
    """For a stack."""
    as_held: bool = False
    """`inputs` counts the columns of a reordered matrix, which may read any rank's inputs."""

    @property
    def is_whole(self) -> bool:
        return self.shape == self.matrix.shape

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(share.size for share in (self.experts, self.rows, self.inputs) if share)

    def packing(self, whole: Packing) -> Packing | None:
        """That of the part, or None if no kernel could take it. Cut groups become smaller ones."""
        if self.inputs.is_whole:
            return whole
        [run] = self.inputs.runs
        by_row = whole.group == self.inputs.whole
        group = len(run) if by_row else gcd(whole.group, run.start, run.stop)
        if len(run) % 32 or group % 16 or (whole.reordered and not self.as_held):
            return None
        return replace(whole, group=group)

    def of_plain(self, weight: Tensor) -> Tensor:
        return self.inputs.take(self._own_rows(weight), -1)

    def of_packed(self, weight: Packed) -> Packed:
        weight = weight.map_rows(self._own_rows)
        if self.inputs.is_whole:
            return weight
        [run], whole, part = self.inputs.runs, weight.packing, self.packing(weight.packing)
        assert part
        groups = [start // whole.group for start in run[:: part.group]]
        return replace(
            weight,
            packing=part,
            codes=weight.codes[..., run.start * whole.bits // 8 : run.stop * whole.bits // 8],
            scales=weight.scales[..., groups],
            offsets=None if weight.offsets is None else weight.offsets[..., groups],
            order=None if weight.order is None else weight.order[run.start : run.stop],
        )

    def _own_rows(self, tensor: Tensor) -> Tensor:
        return self.rows.take(self.experts.take(tensor, 0) if self.experts else tensor, -2)
